"""What a release wrote still opens and gives its lists, and its flags and keys are all there."""

import json
import shutil
from pathlib import Path

import pytest

from edge_rec import Recommendation, Recommendations, Recommender, UserError
from tests.release.surface import COMMANDS, flags, key_paths

RELEASE = Path(__file__).with_name("d2c3424")
SURFACE = json.loads((RELEASE / "surface.json").read_text())
MODELS = ("title", "semantic", "atomic", "factored")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


@pytest.fixture
def run(cli):
    return lambda line: cli(*line.split(), "--json")


def lines_of(folder):
    return [json.loads(line) for line in Path(folder, "users.jsonl").read_text().splitlines()]


def assert_same_lists(found, expected):
    """But for swaps between scores that are equal to the rounding of f32."""
    for new, old in zip(lines_of(found), lines_of(RELEASE / expected), strict=True):
        assert new.keys() >= old.keys()
        assert (new["user"], new["target"]) == (old["user"], old["target"])
        if "scores" not in old:
            assert new["items"] == old["items"]
            continue
        scores = dict(zip(old["items"], old["scores"], strict=True))
        assert new["scores"] == pytest.approx(old["scores"], abs=1e-4)
        in_order = [scores.get(item, old["scores"][-1]) for item in new["items"]]
        assert in_order == pytest.approx(old["scores"], abs=1e-4)


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_every_flag_is_still_there(command):
    now = flags()[command]
    for flag, old in SURFACE["flags"][command].items():
        assert now[flag]["switch"] == old["switch"], flag
        assert old["default"] in (None, now[flag]["default"]), flag
        assert set(now[flag]["choices"]) >= set(old["choices"]), flag
    required = {flag for flag, old in SURFACE["flags"][command].items() if old["required"]}
    assert {flag for flag, new in now.items() if new["required"]} <= required


@pytest.mark.parametrize("name", SURFACE["keys"])
def test_every_json_key_is_still_there(run, name):
    assert set(SURFACE["keys"][name]) - key_paths(run(COMMANDS[name]).json) == set()


def test_the_log_gives_the_stored_dataset(run):
    run(COMMANDS["prepare"])
    for name in ("dataset.inter.json", "dataset.item.json"):
        assert Path("new/dataset", name).read_text() == Path("dataset", name).read_text()
    assert run("inspect dataset").json == run("inspect new/dataset").json


@pytest.mark.parametrize("model", MODELS)
def test_a_gguf_file_and_its_checkpoint_give_the_stored_lists(run, model):
    run(f"convert checkpoints/{model} --data dataset --quant f32 --out new/{model}.gguf")
    for folder in ("gguf", "new"):
        outcome = run(f"eval {folder}/{model}.gguf --data dataset --users 8 --out new/{folder}")
        assert "Warning" not in outcome.err
        assert_same_lists(f"new/{folder}", f"runs/{model}")


@pytest.mark.parametrize("model", MODELS)
def test_the_python_api_gives_the_stored_lists(model):
    line = lines_of(f"runs/{model}")[0]
    with Recommender(f"gguf/{model}.gguf", engine=None, threads=1, beams=20) as recommender:
        found = recommender.recommend(
            history=line["recent"], k=10, exclude_seen=False, allowed=None, excluded=["none"]
        )
        assert recommender.suggest(name="Helo 2")[0] == "Halo 2" and not recommender.synthetic
        with pytest.raises(UserError):
            recommender.recommend([], 0)
    assert isinstance(found, Recommendations) and isinstance(found[0], Recommendation)
    assert (found.unknown, found.fallback, found.dropped, len(found)) == (["none"], False, 0, 10)
    assert [item.score for item in found] == pytest.approx(line["scores"], abs=1e-4)
    assert found.items[0].title == line["titles"][found.items[0].id]


def test_a_studys_runs_compare_as_they_did(run):
    before = json.loads(Path("study/comparison.json").read_text())["runs"]
    after = run("compare " + " ".join(f"study/runs/{row['name']}" for row in before)).json["runs"]
    for old, new in zip(before, after, strict=True):
        for key in ("metrics", "delta", "overlap", "coverage", "latency_ms", "latency_ratio"):
            assert new.get(key) == old.get(key)


def test_a_study_carries_on_with_the_model_that_it_trained(run):
    assert not run("run study.toml --out study").json["failed"]
    for name in ("edge_rec.json", "model.safetensors"):
        path = Path("study/checkpoints/dense", name)
        assert path.read_bytes() == (RELEASE / path).read_bytes()
    for row in ("dense-f32", "dense-f32-llama", "markov"):
        assert_same_lists(f"study/runs/{row}", f"study/runs/{row}")


def test_a_pack_gives_the_lists_of_its_study(run):
    rows = run("run pack --out new").json["runs"]
    assert len(rows) == 5
    for row in rows:
        assert_same_lists(f"new/runs/{row['name']}", f"study/runs/{row['name']}")


def test_a_scored_run_that_shows_seen_items_is_not_set_beside_one_without(run):
    run("eval markov --data dataset --exclude-seen --out new")
    assert run("compare new runs/scored").refused("--exclude-seen")
