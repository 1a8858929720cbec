"""`run` under budgets, with no variants named."""

import filecmp
import json

import pytest

from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.distill import compressed as distill
from edge_rec.prompts.options import PromptOptions
from edge_rec.study.choose import search
from edge_rec.study.choose.candidates import candidate_space
from edge_rec.study.study_file import read_study
from edge_rec.study.variants import VariantRecipe, as_toml

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(distill, "_MOST_EPOCHS", 2)
    monkeypatch.setattr(search, "_MOST_SCREENED", 2)
    monkeypatch.setattr(search, "_MOST_REFINED", 1)


@pytest.fixture
def run(cli, trained_on_codes, data, tmp_path):
    def run(*flags):
        model = f'[model]\ncheckpoint = "{trained_on_codes}"\n[budgets]\nmax_size = "40kB"'
        (tmp_path / "study.toml").write_text(
            f'data = "{data}"\nrounds = 0\nbaselines = []\n{model}'
        )
        return cli("run", tmp_path / "study.toml", "--out", tmp_path / "out", "--json", *flags)

    return run


def test_it_chooses_on_validation_survives_a_stop_and_writes_the_recipe(
    cli, run, tmp_path, monkeypatch
):
    with monkeypatch.context() as stopping:
        stopping.setattr(distill.Trainer, "fit", lambda *_: exit(130))
        assert run().status == 130
    out = tmp_path / "out"
    built = {path: path.stat().st_mtime_ns for path in out.glob("gguf/*")}
    result = run().json
    assert all(path.stat().st_mtime_ns == time for path, time in built.items())

    [choice], tried = result["verdict"]["ship"], result["search"]["candidates"]
    assert (out / "gguf" / choice["file"]).stat().st_size <= 40_000
    assert (
        choice["run"] == max((c for c in tried if c["fits"]), key=lambda c: c["retained"])["name"]
    )
    assert len(tried) == 4 and "learned" in tried[-1]["name"]
    assert [row["name"] for row in result["runs"]] == ["dense-q8_0", choice["run"]]
    for folder, split in (("search", "valid"), ("runs", "test")):
        summaries = (json.loads(path.read_text()) for path in out.glob(f"{folder}/*/summary.json"))
        assert {summary["protocol"]["split"] for summary in summaries} == {split}
    assert [v.name for v in VariantRecipe.read(out / "recipe.toml").variants(0)] == [choice["run"]]
    assert all(c["name"] in (out / "report.html").read_text() for c in tried)

    assert cli("run", out, "--pack", tmp_path / "pack", "--json").json["models"] == 2
    assert filecmp.cmp(out / "ship.gguf", tmp_path / "pack" / choice["file"], shallow=False)
    rows = cli("run", tmp_path / "pack", "--out", tmp_path / "there", "--json").json["runs"]
    assert [row["metrics"] for row in rows] == [row["metrics"] for row in result["runs"]]
    assert cli("run", out).refused("finished study", "--pack")
    assert cli("run", out, "--pack", tmp_path / "p", "--data", "shop").refused("not the dataset")


def test_if_nothing_fits_the_nearest_is_named(run):
    outcome = run("--max-size", "1kB")
    result = json.loads(outcome.out)
    assert (outcome.status, result["verdict"]["ship"]) == (3, [])
    assert f"nearest is {result['runs'][1]['model']}" in result["verdict"]["text"]


def test_a_slower_device_tightens_the_latency_budget(cli, run, tmp_path):
    flags = ("--max-size", "1GB", "--max-latency", "900s", "--latency-from", tmp_path / "device")
    assert run(*flags).refused("no single-request run", "--pack")
    summary = json.loads((tmp_path / "out/search/dense-q8_0/summary.json").read_text())
    (tmp_path / "out/search").rename(tmp_path / "device")
    summary["latency_ms"]["p95"] = 5000.0
    (tmp_path / "device/dense-q8_0/summary.json").write_text(json.dumps(summary))
    found = run(*flags).json["search"]
    assert found["device_slowdown"] == 5000 / found["candidates"][0]["p95_ms"]


def test_sizes_are_known_before_building_and_recipes_read_back(cli, dense, dataset, data, tmp_path):
    checkpoint = open_checkpoint(str(dense))
    candidates = [
        *candidate_space(checkpoint, prompter_for(checkpoint, dataset, PromptOptions()), dataset, 0)
    ]
    for candidate in candidates[::7]:
        (tmp_path / "r.toml").write_text(as_toml(candidate.variant))
        assert VariantRecipe.read(tmp_path / "r.toml").variants(0)[0].name == candidate.variant.name
    chosen = [
        next(c for c in candidates if part in c.variant.name and "q2_0" in c.variant.name)
        for part in ("+narrow", "+anchored-1-")
    ]
    tables = "".join(as_toml(c.variant).partition("\n")[2] for c in chosen)
    (tmp_path / "s.toml").write_text(f'data = "{data}"\n{tables}[model]\ncheckpoint = "{dense}"')
    assert not cli(
        "run", tmp_path / "s.toml", "--out", tmp_path, "--pack", tmp_path / "p", "--json"
    ).json["failed"]
    for candidate in chosen:
        size = (tmp_path / f"gguf/{candidate.variant.name}.gguf").stat().st_size
        assert 0 <= candidate.file_bytes - size < 2000


def test_a_study_with_variants_is_only_judged_by_its_budgets(tmp_path):
    (tmp_path / "s.toml").write_text(
        'data = "shop"\n[budgets]\nmax_loss = "2%"\nmax_latency = 30\n[[variant]]'
    )
    study = read_study(tmp_path / "s.toml")
    assert (study.budgets.loss, study.budgets.latency, study.searches) == (0.02, 30, False)


def test_with_a_loss_alone_a_smaller_file_reaches_the_test_target(
    cli, trained_on_codes, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(search, "_MOST_SCREENED", 1)  # A second would depend on the clock.
    # Markov beats this model, so with it the verdict would ship nothing.
    study = f'data = "{data}"\nbaselines = []\n[model]\ncheckpoint = "{trained_on_codes}"'
    (tmp_path / "s.toml").write_text(f'{study}\n[budgets]\nmax_loss = "10%"\nminutes = 0.1')
    result = cli("run", tmp_path / "s.toml", "--out", tmp_path, "--json").json
    assert result["runs"][1]["file_bytes"] < result["runs"][0]["file_bytes"]
    assert filecmp.cmp(
        tmp_path / "ship.gguf", tmp_path / "gguf" / result["verdict"]["ship"][0]["file"]
    )


def test_a_model_that_cannot_write_lists_is_refused_before_any_variant(
    cli, trained_on_codes, data, tmp_path
):
    outcome = cli("run", trained_on_codes, "--data", data, "--search", "list", "--out", tmp_path)
    assert outcome.refused("writes codes") and not (tmp_path / "gguf").exists()


def test_a_factored_model_is_refused(cli, factored, data, tmp_path):
    assert cli("run", factored, "--data", data, "--out", tmp_path).refused("is factored")


def test_a_search_does_not_replace_the_training_recipe(cli, data, tmp_path):
    (tmp_path / "recipe.toml").write_text("epochs = 1")
    (tmp_path / "s.toml").write_text(f'data = "{data}"\n[model]\nrecipe = "recipe.toml"')
    outcome = cli("run", tmp_path / "s.toml", "--out", tmp_path, "--max-size", "1MB")
    assert outcome.refused("recipe.toml", "could be lost")


def test_a_search_is_not_reported_on_the_targets_that_it_chose_on(cli, dense, data, tmp_path):
    flags = ("--data", data, "--split", "valid", "--out", tmp_path / "out")
    for budget in (("--max-loss", "5%"), ("--max-size", "1MB")):
        assert cli("run", dense, *flags, *budget).refused("Leave out --split valid")
    assert not (tmp_path / "out").exists()
