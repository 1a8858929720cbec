"""What a release wrote still opens and gives its lists, and its flags and keys are all there."""

import json
import math
import shutil
from pathlib import Path

import pytest

from edge_rec import Recommendation, Recommendations, Recommender, UserError
from tests.release.surface import COMMANDS, flags, key_paths

pytestmark = pytest.mark.usefixtures("quick", "few_steps")

RELEASES = ("d2c3424", "9529043", "7f44064")
HERE = Path(__file__).parent
SURFACES = [json.loads((HERE / name / "surface.json").read_text()) for name in RELEASES]
MODELS = [(r, file.stem) for r in RELEASES for file in sorted((HERE / r).glob("gguf/*.gguf"))]
each_release = pytest.mark.parametrize("release", RELEASES, indirect=True)
each_model = pytest.mark.parametrize(("release", "model"), MODELS, indirect=["release"])


@pytest.fixture(autouse=True)
def release(request, tmp_path, monkeypatch):
    """Work in a copy of a release's folder, by default the last. Give the original."""
    original = HERE / getattr(request, "param", RELEASES[-1])
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "release"))
    return original


@pytest.fixture
def run(cli):
    return lambda line: cli(*line.split(), "--json")


def lines_of(folder):
    return [json.loads(line) for line in Path(folder, "users.jsonl").read_text().splitlines()]


def scoring_of(folder):
    """Before version 3, every scoring was plain."""
    return json.loads(Path(folder, "summary.json").read_text())["protocol"].get("scoring", "plain")


def unshared(items, scores, model):
    """Items 7 and 8 have one title. A release gave its whole probability to each."""
    scored = dict(zip(items, scores, strict=True))
    return {i: s for i, s in scored.items() if model != "title" or i not in ("7", "8")}


def assert_same_lists(found, expected):
    """But for swaps between scores that are equal to the rounding of f32."""
    drops_seen = json.loads(Path(found, "summary.json").read_text()).get("drops_seen")
    for new, old in zip(lines_of(found), lines_of(expected), strict=True):
        assert new.keys() >= old.keys()
        assert (new["user"], new["target"]) == (old["user"], old["target"])
        if drops_seen:  # Beside a model with a repeat term, a baseline now gets that filter too.
            kept = [item for item in old["items"] if item in new["items"]]
            assert kept and kept == new["items"][: len(kept)]
            continue
        if "scores" not in old:
            assert new["items"] == old["items"]
            continue
        new, old = (unshared(line["items"], line["scores"], expected.name) for line in (new, old))
        common = min(len(new), len(old))
        assert [*new.values()][:common] == pytest.approx([*old.values()][:common], abs=1e-4)
        in_order = [old.get(item, min(old.values())) for item in new][:common]
        assert in_order == pytest.approx([*old.values()][:common], abs=1e-4)


def test_every_flag_is_still_there():
    today = flags()
    for command, stored in (each for surface in SURFACES for each in surface["flags"].items()):
        now = today[command]
        for flag, old in stored.items():
            assert now[flag]["switch"] == old["switch"], (command, flag)
            if flag not in (
                "--hold-out",
                "--exposure",
                "--method",
                "--scoring",
            ):  # See the changelog.
                assert old["default"] in (None, now[flag]["default"]), (command, flag)
            assert set(now[flag]["choices"]) >= set(old["choices"]), (command, flag)
        required = {flag for flag, old in stored.items() if old["required"]}
        assert {flag for flag, new in now.items() if new["required"]} <= required, command


@pytest.mark.parametrize("name", COMMANDS)
def test_every_json_key_is_still_there(run, name):
    stored = {key for surface in SURFACES for key in surface["keys"].get(name, [])}
    assert stored and stored - key_paths(run(COMMANDS[name]).json) == set()


@each_release
def test_the_log_gives_the_stored_dataset(run):
    run(COMMANDS["prepare"])
    for name in ("dataset.inter.json", "dataset.item.json"):
        assert Path("new/dataset", name).read_text() == Path("dataset", name).read_text()
    assert run("inspect dataset").json == run("inspect new/dataset").json


@each_model
def test_a_gguf_file_and_its_checkpoint_give_the_stored_lists(run, release, model, monkeypatch):
    monkeypatch.setattr("edge_rec.runtime.search.fitting._VALIDATION_USERS", 96)  # As recorded.
    folders = ["gguf"]
    if Path("checkpoints", model).exists():
        run(f"convert checkpoints/{model} --data dataset --quant f32 --out new/{model}.gguf")
        folders.append("new")
    for folder in folders:
        out, scoring = f"new/{folder}", scoring_of(f"runs/{model}")
        outcome = run(
            f"eval {folder}/{model}.gguf --data dataset --users 8 --scoring {scoring} --out {out}"
        )
        assert "Warning" not in outcome.err
        assert_same_lists(out, release / "runs" / model)


@each_release
def test_a_file_of_titles_gets_catalogue_scoring_in_eval_and_in_serving_alike(run):
    assert (
        run("eval gguf/title.gguf --data dataset --users 1 --out new").json["protocol"]["scoring"]
        == "catalogue"
    )
    [line] = lines_of("new")
    with Recommender("gguf/title.gguf") as recommender:
        found = recommender.recommend(line["recent"], k=999)
    assert sum(math.exp(item.score) for item in found) == pytest.approx(1)
    assert [item.score for item in found][:10] == pytest.approx(line["scores"], abs=1e-4)


def test_a_dataset_with_listed_cases_gives_the_stored_lists(run, release):
    run("eval markov --data orders --cutoffs 1,10 --out new")
    assert_same_lists("new", release / "runs/orders")
    assert run("compare runs/orders new").json["runs"][1]["delta"] == 0


@each_model
def test_the_python_api_gives_the_stored_lists(release, model):
    line = lines_of(f"runs/{model}")[0]
    with Recommender(
        f"gguf/{model}.gguf", engine=None, threads=1, beams=20, scoring=scoring_of(f"runs/{model}")
    ) as recommender:
        found = recommender.recommend(
            history=line["recent"], k=10, exclude_seen=False, allowed=None, excluded=["none"]
        )
        assert recommender.suggest(name="Helo 2")[0] == "Halo 2" and not recommender.synthetic
        with pytest.raises(UserError):
            recommender.recommend([], 0)
    assert isinstance(found, Recommendations) and isinstance(found[0], Recommendation)
    assert (found.unknown, found.fallback, found.dropped, len(found)) == (["none"], False, 0, 10)
    new = unshared([item.id for item in found], [item.score for item in found], model)
    old = [*unshared(line["items"], line["scores"], model).values()]
    assert [*new.values()][: len(old)] == pytest.approx(old, abs=1e-4)
    assert found.items[0].title == line["titles"][found.items[0].id]


@each_release
def test_a_studys_runs_compare_as_they_did(run):
    before = json.loads(Path("study/comparison.json").read_text())["runs"]
    after = run("compare " + " ".join(f"study/runs/{row['name']}" for row in before)).json["runs"]
    for old, new in zip(before, after, strict=True):
        for key in ("metrics", "delta", "overlap", "coverage", "latency_ms", "latency_ratio"):
            assert new.get(key) == old.get(key)


@each_release
def test_a_study_carries_on_with_the_model_that_it_trained(run, release):
    assert not run("run study.toml --out study").json["failed"]
    for name in ("edge_rec.json", "model.safetensors"):
        path = Path("study/checkpoints/dense", name)
        assert path.read_bytes() == (release / path).read_bytes()
    for row in ("dense-f32", "dense-f32-llama", "markov"):
        assert_same_lists(f"study/runs/{row}", release / "study/runs" / row)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("atomic.toml", "epochs = 3", "epochs = 2"),
        ("study.toml", "threads = 1", "seed = 1"),
        ("study.toml", "[protocol]", "[prompt]\nhistory = 5\n[protocol]"),
        ("log.csv", "\nu1,", "\nu0,"),
        ("study/checkpoints/dense/config.json", "{", "{ "),
    ],
)
def test_a_study_that_has_changed_since_trains_again(run, monkeypatch, file, old, new):
    Path(file).write_text(Path(file).read_text().replace(old, new, 1))
    monkeypatch.setattr("edge_rec.study.build.train", lambda *_, **__: exit("It trains."))
    assert run("run study.toml --out study").status == "It trains."


@each_release
def test_a_pack_gives_the_lists_of_its_study(run, release):
    rows = run("run pack --out new").json["runs"]
    assert len(rows) == 5
    for row in rows:
        assert_same_lists(f"new/runs/{row['name']}", release / "study/runs" / row["name"])


@each_release
def test_a_scored_run_that_shows_seen_items_is_not_set_beside_one_without(run):
    run("eval markov --data dataset --exclude-seen --out new")
    assert run("compare new runs/scored").refused("--exclude-seen")
