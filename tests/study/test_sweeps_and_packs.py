import json
import re
import shutil
import signal
import subprocess
from dataclasses import replace

import pytest
import torch

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.data.lcrec import read_folder, write_copy
from edge_rec.data.shop import generate_shop
from edge_rec.evaluation.workers.process import Worker
from edge_rec.study.variants import VariantRecipe
from tests.support.models import factor
from tests.support.processes import lists_of, start, wait_for_lines

pytestmark = pytest.mark.usefixtures("quick")

SWEEP = """
[[variant]]
method = ["dense", "svd", "whiten"]
calibration = [16, 256]
quant = ["f16", "q4_0"]
rounding = "gptq"
"""


def write_study(folder, data, dense, variants, users=4):
    (folder / "v.toml").write_text(variants)
    top = f'data = "{data}"\nvariants = "v.toml"\nalso_on_llama = []\nrounds = 0\nthreads = 1'
    tables = f'[model]\ncheckpoint = "{dense}"\n[prompt]\nitem_format = "title"'
    (folder / "s.toml").write_text(f"{top}\n{tables}\n[protocol]\nusers = {users}")
    return folder / "s.toml"


def test_a_sweep_has_one_row_for_each_combination_that_differs(tmp_path):
    (tmp_path / "v.toml").write_text(SWEEP)
    assert [variant.name for variant in VariantRecipe.read(tmp_path / "v.toml").variants(0)] == [
        *("dense-f16", "dense-q4_0-gptq-c16", "dense-q4_0-gptq"),
        *("svd-0.5-f16", "svd-0.5-q4_0-gptq-c16", "svd-0.5-q4_0-gptq"),
        *(
            "whiten-0.5-c16-f16",
            "whiten-0.5-c16-q4_0-gptq",
            "whiten-0.5-f16",
            "whiten-0.5-q4_0-gptq",
        ),
    ]


def test_a_sweep_decomposes_each_layer_once_and_gets_the_same_weights(
    cli, dense, dataset, data, tmp_path, monkeypatch
):
    eigh, calls = torch.linalg.eigh, []
    monkeypatch.setattr(torch.linalg, "eigh", lambda square: calls.append(1) or eigh(square))
    variants = '[[variant]]\nmethod = ["whiten", "od-llm"]\nkeep = [0.3, 0.6]\n'
    study = write_study(tmp_path, data, dense, variants + "calibration = 32\nrank_multiple = 1")
    assert (
        cli("run", study, "--out", tmp_path, "--pack", tmp_path / "pack", "--json").json["models"]
        == 4
    )
    assert len(calls) == 14 and not (tmp_path / ".shared").exists()
    alone = factor(dense, dataset, tmp_path / "alone", keep=0.6)
    swept = tmp_path / "checkpoints/od-llm-0.6-c32-r1"
    assert open_checkpoint(str(swept)).digest == open_checkpoint(str(alone)).digest


def test_a_variant_that_fails_or_crashes_is_a_row_and_the_others_finish(
    cli, dense, data, tmp_path, monkeypatch
):
    answer = Worker.answer

    def crashing(self, job):
        if "q8_0" in self._name:
            self._process.send_signal(signal.SIGSEGV)
        return answer(self, job)

    variants = 'variant = [{}, {quant = "q8_0"}, {method = "svd", keep = 0.01}, {quant = "q4_0"}]'
    arguments = ("run", write_study(tmp_path, data, dense, variants), "--out", tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr("edge_rec.evaluation.workers.process.subprocess", subprocess)
        patch.setattr(Worker, "answer", crashing)
        patch.setenv("TTY_COMPATIBLE", "1")
        patch.setenv("TERM", "xterm")
        outcome = cli(*arguments)
    drawn, shown = (re.sub(r"\x1b\[[\d;?]*\w", "", text) for text in (outcome.err, outcome.out))
    result = json.loads((tmp_path / "out/comparison.json").read_text())
    assert [row["name"] for row in result["runs"]] == [
        "dense-f16",
        "dense-q4_0",
        "popularity",
        "markov",
        "similar",
        "no-network",
    ]
    # The live table, as it stood above the last row's progress bar.
    frame = drawn.rpartition("evaluate 5/6")[2].partition("Evaluating dense-q4_0")[0]
    live = {
        name: cells[:2] for name, *cells in map(str.split, filter(str.strip, frame.split("\n")))
    }
    for row in (result["runs"][0], *result["runs"][2:]):
        assert live[row["name"]] == [f"{row['metrics'][name]:.4f}" for name in ("HR@10", "NDCG@10")]
    assert (live["dense-q8_0"], live["svd-0.01-f16"], live["dense-q4_0"]) == (
        ["failed"],
        ["failed"],
        [],
    )
    causes = {row["name"]: row["cause"] for row in result["failed"]}
    assert "cannot be met" in causes["svd-0.01-f16"] and "SIGSEGV" in causes["dense-q8_0"]
    assert ["dense-q8_0", "failed"] in [line.split() for line in shown.splitlines()]
    assert [row["name"] for row in cli(*arguments, "--json").json["failed"]] == ["svd-0.01-f16"]

    hopeless = write_study(tmp_path, data, dense, 'variant = [{method = "svd", keep = 0.01}, {}]')
    assert cli("run", hopeless, "--out", tmp_path / "out").refused("svd-0.01-f16", "the reference")


def test_a_programming_error_ends_a_study_with_its_traceback(
    cli, dense, data, tmp_path, monkeypatch
):
    monkeypatch.setattr("edge_rec.compression.steps.truncate.truncate", lambda *_: 1 / 0)
    study = write_study(tmp_path, data, dense, 'variant = [{}, {method = "svd"}]')
    with pytest.raises(ZeroDivisionError):
        cli("run", study, "--out", tmp_path / "out")


@pytest.fixture
def pack(cli, dense, data, tmp_path):
    """Written in one place, and moved to another. Nothing else of the build is left."""
    (built := tmp_path / "workstation").mkdir()
    study = write_study(built, data, dense, 'variant = [{quant = ["q8_0", "q4_0"]}]', users=80)
    assert cli("run", study, "--out", built, "--pack", built / "pack").status == 0
    assert not (built / "runs").exists()
    (built / "pack").rename(tmp_path / "pack")
    shutil.rmtree(built)
    assert str(tmp_path) not in (tmp_path / "pack/pack.json").read_text()
    return tmp_path / "pack"


def test_a_pack_that_is_killed_on_the_device_resumes(cli, pack, data, tmp_path):
    (pack / "._Tiny.inter.json").write_bytes(b"left by a Mac")
    arguments, run = ("run", pack, "--threads", 1, "--out", tmp_path / "out"), tmp_path / "out/runs"
    process = start(*arguments)
    wait_for_lines(run / "dense-q4_0", 3, process)
    process.send_signal(signal.SIGSTOP)
    assert cli(*arguments).refused("Another edge-rec")
    process.kill()
    process.communicate()
    outcome = cli(*arguments, "--json")
    assert [row["users"] for row in outcome.json["runs"]] == [80] * 6
    assert "Evaluating dense-q8_0" not in outcome.err and "Resuming" in outcome.err
    flags = ("--data", data, "--engine", "ggml", "--threads", 1, "--out", tmp_path / "direct")
    cli("eval", pack / "dense-q4_0.gguf", *flags)
    assert lists_of(run / "dense-q4_0") == lists_of(tmp_path / "direct")


def test_a_pack_that_was_copied_badly_is_refused_before_any_work(cli, pack, tmp_path):
    model = bytearray((pack / "dense-q4_0.gguf").read_bytes())
    model[-999] ^= 1
    (pack / "dense-q4_0.gguf").write_bytes(model)
    (pack / "Tiny.item.json").unlink()
    outcome = cli("run", pack, "--out", tmp_path / "out")
    assert outcome.refused("dense-q4_0.gguf does not match", "Tiny.item.json is missing")
    manifest = (pack / "pack.json").read_text().replace('"row": "dense', '"row": "../dense')
    (pack / "pack.json").write_text(manifest)
    assert cli("run", pack, "--out", tmp_path / "out").refused("pack.json is damaged")
    assert cli("run", tmp_path).refused("not a pack") and not (tmp_path / "out").exists()


def test_a_packs_dataset_reads_back_as_it_was(tmp_path):
    shop = generate_shop()
    titles = {**shop.titles, shop.items[0]: "Tags such as <b> &amp; more"}
    write_copy(replace(shop, titles=titles), tmp_path)
    found = read_folder(tmp_path)
    assert (found.titles, found.sequences, found.codes) == (titles, shop.sequences, shop.codes)
    assert found.synthetic
