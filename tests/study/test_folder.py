"""What `run` may and may not do to its output folder, and to the file to ship."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch

import edge_rec
from edge_rec import Budgets, UserError
from edge_rec.checkpoint.resume import save_tensors
from edge_rec.core.writing import new_file, new_folder
from tests.support.models import random_checkpoint

pytestmark = pytest.mark.usefixtures("quick", "few_steps")

RELEASE = Path(__file__).parents[1] / "release/9529043"
FITS = Budgets(size=1e9)


@pytest.fixture
def study(dense, data):
    return {
        "data": data,
        "rounds": 0,
        "baselines": [],
        "also_on_llama": [],
        "model": {"checkpoint": dense},
        "protocol": {"users": 2},
        "variant": [{"quant": "q8_0"}],
    }


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        *("recipe.toml", "report.html", "comparison.json", "steps.json", "outputs.json"),
        *("ship.gguf", "gguf/dense-q8_0.gguf", ".shared/notes", "runs/markov/summary.json"),
    ],
)
def test_a_folder_of_the_users_own_files_is_refused(cli, dense, data, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    outcome = cli("run", dense, "--data", data, "--max-size", "1GB", "--out", tmp_path)
    assert outcome.refused(tmp_path / name.split("/")[0], "new or empty folder")
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_pack_does_not_replace_a_users_report(cli, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert cli("run", RELEASE / "pack", "--out", tmp_path).refused("report.html")


def test_the_file_to_ship_is_a_copy_that_changes_only_with_the_verdict(
    study, dataset, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    edge_rec.run_study(study, out, FITS)
    published = [out / name for name in ("ship.gguf", "report.html", "comparison.json")]
    before, built = [path.read_bytes() for path in published], out / "gguf/dense-q8_0.gguf"
    assert not published[0].is_symlink() and before[0] == built.read_bytes()

    other = random_checkpoint(tmp_path / "other", dataset, num_hidden_layers=1)
    study["model"]["checkpoint"] = other
    for stopped_in in ("study.evaluation.evaluate", "report.render.page.page"):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(f"edge_rec.{stopped_in}", lambda *_, **__: exit())
            edge_rec.run_study(study, out, FITS)
        assert built.read_bytes() != before[0]
        assert [path.read_bytes() for path in published] == before
    edge_rec.run_study(study, out, FITS)
    assert published[0].read_bytes() == built.read_bytes()

    published[0].write_bytes(b"updated by the user")
    with pytest.raises(UserError, match=r"ship\.gguf .* has been changed"):
        edge_rec.run_study(study, out, FITS)
    shutil.copyfile(built, published[0])
    assert not edge_rec.run_study(study, out, Budgets(size=1)).verdict["ship"]
    assert not published[0].exists()


def test_a_study_that_is_run_again_without_budgets_still_has_a_file_to_ship(
    study, tmp_path, caplog
):
    edge_rec.run_study(study, tmp_path, FITS)
    edge_rec.run_study(study, tmp_path)
    assert (tmp_path / "ship.gguf").read_bytes() == (tmp_path / "gguf/dense-q8_0.gguf").read_bytes()
    edge_rec.run_study(study, tmp_path, Budgets(size=1))
    assert not (tmp_path / "ship.gguf").exists() and "Removed the earlier" in caplog.text


def test_an_earlier_releases_link_becomes_a_file_before_anything_is_built(
    cli, tmp_path, monkeypatch
):
    folder = shutil.copytree(RELEASE, tmp_path / "release") / "study"
    (ship := folder / "ship.gguf").symlink_to("gguf/dense-f32.gguf")
    monkeypatch.setattr("edge_rec.study.build.prepare", lambda *_: exit("Stopped."))
    for _ in range(2):
        assert cli("run", folder.with_suffix(".toml"), "--out", folder).status == "Stopped."
    assert not ship.is_symlink()
    assert ship.read_bytes() == (RELEASE / "study/gguf/dense-f32.gguf").read_bytes()


def test_a_file_that_a_baseline_beats_is_not_shipped(study, tmp_path):
    edge_rec.run_study(study, tmp_path, FITS)
    assert (tmp_path / "ship.gguf").exists()
    study |= {"baselines": ["popularity", "markov"], "protocol": {}}
    study["prompt"] = {"item_format": "title", "history": 3}
    verdict = edge_rec.run_study(study, tmp_path, FITS).verdict
    assert not verdict["ship"] and not (tmp_path / "ship.gguf").exists()
    model = f"--data {study['data']} --base {study['model']['checkpoint']}"
    assert f"train {model} --item-format title --history 3 " in verdict["text"]


def test_comparing_a_refitted_study_again_names_both_files(cli, study, tmp_path):
    (tmp_path / "r.toml").write_text("width = 32\nfeed_forward = 32\nlayers = 1\nepochs = 1")
    study["model"] = {"recipe": tmp_path / "r.toml", "all_data": True}
    edge_rec.run_study(study, tmp_path / "out", FITS)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    verdict = cli("compare", moved, "--max-size", "1GB", "--json").json["verdict"]
    refitted = moved / "all-data/gguf/dense-q8_0.gguf"
    assert verdict["all_data_files"] == [str(refitted)] and str(refitted) in verdict["text"]
    assert "dense-q8_0.gguf" in verdict["text"].replace(str(refitted), "")
    assert (moved / "ship.gguf").read_bytes() == refitted.read_bytes()
    assert json.loads((moved / "comparison.json").read_text())["verdict"]["ship"] == verdict["ship"]


def test_a_failed_write_names_the_output(tmp_path, monkeypatch):
    out, tensors = tmp_path / "model", {"w": torch.zeros(10_000)}
    with pytest.raises(UserError, match=f"Cannot write {out}: No such"), new_file(out) as draft:
        save_tensors(tensors, draft / "gone/file")
    failing = pytest.raises(UserError, match=f"Cannot write {out}: I/O")
    with failing, new_folder(out, "marker", bool) as draft:
        raise OSError(errno.EIO, "I/O error", str(draft / "config.json"))
    with pytest.raises(PermissionError), new_file(out):  # It was a read that failed.
        raise OSError(errno.EACCES, "Permission denied", "log.csv")

    def without_room(*_):
        raise RuntimeError("Error while serializing: No space left on device (os error 28)")

    monkeypatch.setattr("edge_rec.checkpoint.resume.save_file", without_room)
    with pytest.raises(UserError, match=f"Cannot write {out}.*the disk is full"):
        edge_rec.compress(RELEASE / "checkpoints/atomic", RELEASE / "dataset", out, rank_multiple=4)
