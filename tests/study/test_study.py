import json
import re
import time
from dataclasses import replace
from pathlib import Path

import polars
import pytest

from edge_rec import api
from edge_rec.checkpoint.locate import locate
from edge_rec.evaluation.runs.folder import read_run
from edge_rec.study.datasets_file import read_studies
from edge_rec.study.study_file import RunOptions, read_study
from edge_rec.training.options import DEFAULT_EMBEDDER
from edge_rec.training.train import train
from tests.support.models import unless_downloadable

pytestmark = pytest.mark.usefixtures("quick", "few_steps")

ROOT = Path(__file__).parents[2]
VARIANTS = """
[[variant]]
quant = ["f16", "q4_0"]
[[variant]]
method = "od-llm"
calibration = 40
quant = "q8_0"
"""


@pytest.fixture
def study(data, tmp_path):
    def write(text='[model]\nrecipe = "model.toml"\n[protocol]\nusers = 30', variants=VARIANTS):
        (tmp_path / "model.toml").write_text("width = 128\nfeed_forward = 128\nepochs = 2")
        (tmp_path / "variants.toml").write_text(variants)
        (tmp_path / "s.toml").write_text(
            f'data = "{data}"\nvariants = "variants.toml"\nrounds = 6\n{text}'
        )
        return tmp_path / "s.toml"

    return write


def steps_run(outcome):
    return re.findall(
        r"^(Training|Compressing|Writing \S+|Evaluating \S+?)\b.*took", outcome.err, re.M
    )


def test_a_study_goes_to_a_table_and_redoes_only_what_changed(cli, study, tmp_path):
    out = tmp_path / "out"
    result = cli("run", study(), "--out", out, "--json").json
    assert [(row["name"], row["engine"]) for row in result["runs"]] == [
        ("dense-f16", "ggml"),
        ("dense-q4_0", "ggml"),
        ("od-llm-0.5-c40-q8_0", "ggml"),
        ("dense-f16-llama", "llama"),
        ("popularity", None),
        ("markov", None),
        ("similar", None),
        ("no-network", None),
    ]
    assert result == json.loads((out / "comparison.json").read_text())

    again = cli("run", study(), "--out", out)
    assert steps_run(again) == []
    assert max(map(len, again.out.splitlines())) <= 80 and "…" not in again.out
    [headings] = [line.split() for line in again.out.splitlines() if line.startswith("run ")]
    assert {"NDCG@10", "overlap", "size", "latency"} <= set(headings)
    second = result["runs"][2]
    assert f"{second['overlap']:.0%}" in again.out
    assert f"{second['delta']:+.4f}" in cli("compare", out, "--columns", "all").out
    assert cli("compare", out, "--columns", "sise").refused("no column 'sise'", "'size'")

    (out / "gguf" / "dense-q4_0.gguf").write_bytes(b"damaged")
    changed = cli("run", study(variants=VARIANTS + "keep = 0.75"), "--out", out)
    assert [step.split()[0] for step in steps_run(changed)] == [
        "Writing",
        "Compressing",
        "Writing",
        "Evaluating",
    ]


@pytest.mark.parametrize("key", ["checkpoint", "base"])
def test_a_study_can_start_from_a_pretrained_model(cli, study, dense, tmp_path, key, recipes):
    text = f'baselines = ["small"]\nalso_on_llama = []\n[model]\n{key} = "{dense}"\n'
    text += "[protocol]\nusers = 3"
    outcome = cli("run", study(text, "[[variant]]"), "--out", tmp_path / "out", "--json")
    row, small, *_ = outcome.json["runs"]
    assert (small["name"], small["provenance"]["source"]) == ("small", "trained from scratch")
    assert 0 < small["file_bytes"] != row["file_bytes"]
    assert (row["users"], row["provenance"]["source"]) == (3, "dense")
    assert ("training" in row["provenance"]) == (key == "base")


def test_a_studys_minutes_include_its_teacher(dense, data, tmp_path, monkeypatch, recipes):
    deadlines, teachers = [], []

    def short(plan, out, started):
        deadlines.append(started + 60 * plan.recipe.minutes - time.monotonic())
        teachers.append(plan.teacher)
        if plan.base:
            exit()
        train(plan, out, started)

    monkeypatch.setattr("edge_rec.study.build.train", short)
    with pytest.raises(SystemExit):
        api.run_study({"data": data, "model": {"base": dense, "minutes": 1}}, tmp_path)
    spent = teachers[1].provenance["training"]["seconds"]
    assert teachers[1].folder == tmp_path / "checkpoints/small"
    assert deadlines[0] <= 30 and deadlines[1] <= 60 - min(spent, deadlines[0])


@pytest.mark.parametrize(
    ("text", "variants", "cause"),
    [
        ("[protocol]\nbeam = 5", VARIANTS, "Did you mean 'beams'?"),
        ('also_on_llama = ["dense-q8_0"]', VARIANTS, "'dense-q8_0'"),
        ('[model]\nrecipe = "gone.toml"', VARIANTS, "gone.toml"),
        ("", "[[variant]]\nkeep = 0.5", "without a method"),
        ("", '[[variant]]\nquant = "q3"', "variant.1.quant"),
    ],
)
def test_a_slip_is_found_before_any_work(cli, study, tmp_path, text, variants, cause):
    assert cli("run", study(text, variants), "--out", tmp_path / "out").refused(cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("eval/*.toml")), ids=lambda path: path.name)
def test_the_shipped_studies_are_valid_and_need_no_other_commands_output(path):
    read = read_studies(path, RunOptions())
    for study in [each.study for each in read.values()] if isinstance(read, dict) else [read]:
        settings = study.settings
        assert study.own_variants and settings.data in (
            "instruments",
            "games",
            "arts",
            "industrial",
        )
        assert not settings.index
        assert settings.model.checkpoint in (None, "HuggingFaceTB/SmolLM2-1.7B")
        assert settings.model.base in (None, "HuggingFaceTB/SmolLM2-135M")


def test_a_study_can_make_its_own_codes(cli, study, tmp_path):
    tables = '[model]\nrecipe = "model.toml"\n[prompt]\nitem_format = "semantic"'
    path = study(f"own_codes = true\n{tables}", "[[variant]]")
    with unless_downloadable(DEFAULT_EMBEDDER):
        locate(DEFAULT_EMBEDDER)
    outcome = cli("run", path, "--out", tmp_path / "out", "--pack", tmp_path / "pack")
    assert outcome.status == 0 and "they are made" in outcome.err
    assert (tmp_path / "out/checkpoints/dense/edge_rec.index.json").exists()


def test_the_demo_ends_with_the_table_and_one_customer(cli, tmp_path, monkeypatch):
    def shortened(path):
        study = read_study(path)
        protocol = study.settings.protocol.model_copy(update={"users": 8})
        settings = study.settings.model_copy(update={"protocol": protocol, "rounds": 0})
        recipe = study.recipe.model_copy(update={"minutes": 0.05})
        return replace(study, settings=settings, recipe=recipe)

    monkeypatch.setattr("edge_rec.study.demonstration.read_study", shortened)
    shown = cli("demo", "--out", tmp_path).out
    assert shown.startswith("shop (synthetic): 8 users")
    assert ("Ship " in shown) != ("not recommended" in " ".join(shown.split()))
    example = cli("demo", "--out", tmp_path, "--json").json["example"]
    history = [item["id"] for item in example["history"]]
    served = cli(
        "recommend", example["file"], *history, "--engine", "ggml", "--exclude-seen", "--json"
    ).json
    assert (served["items"], served["synthetic"]) == (example["items"], True)
    assert "shop (synthetic)" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(item["title"] in shown for item in example["history"] + example["items"])


def test_a_terminal_shows_the_steps_and_the_table_filling_in(cli, study, tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    path = study('[model]\nrecipe = "model.toml"\n[protocol]\nusers = 5')
    outcome = cli("run", path, "--out", tmp_path / "out")
    drawn, final = (re.sub(r"\x1b\[[\d;?]*\w", "", text) for text in (outcome.err, outcome.out))
    assert "▶ train 0/1  · compress 0/1  · convert 0/3  · evaluate 0/8  · compare 0/3" in drawn
    frame = drawn.partition("convert 1/3  ▶ evaluate 1/8")[2].partition("Evaluating")[0]
    assert re.search(r"^dense-f16 +0\.\d{4} +0\.\d{4} .* kB.*\ndense-q4_0 *\n", frame, re.M)
    assert max(map(len, final.splitlines())) <= 80 and "…" not in final
    monkeypatch.setenv("COLUMNS", "140")
    wide = re.sub(r"\x1b\[[\d;?]*\w", "", cli("run", path, "--out", tmp_path / "out").out)
    assert 80 < max(map(len, wide.splitlines())) <= 140 and "…" not in wide


def test_a_raw_log_goes_straight_to_the_table(cli, dataset, tmp_path):
    rows = (f"{user},{item}" for user, items in dataset.sequences.items() for item in items)
    (tmp_path / "orders.csv").write_text("\n".join(["customer,sku", *rows]))
    arguments = ("run", tmp_path / "orders.csv", "--users", 5, "--out", tmp_path / "out", "--json")
    runs = cli(*arguments).json["runs"]
    assert [row["name"] for row in runs] == [
        *("dense-q8_0", "dense-q4_0", "od-llm-q8_0", "fisher-q8_0", "fisher-q4_0"),
        "popularity",
        "markov",
        "no-network",
    ]
    assert (runs[0]["dataset"]["name"], runs[0]["prompt"]["item_format"]) == ("orders", "atomic")
    assert runs[0]["provenance"]["training"]["ranker"]["epochs"] == 8

    # The same, written as a study, finds it all done.
    tables = '[prepare]\nmin_count = 5\n[prompt]\nitem_format = "atomic"\n[protocol]\nusers = 5'
    (tmp_path / "s.toml").write_text(f'log = "orders.csv"\n{tables}')
    again = cli("run", tmp_path / "s.toml", "--out", tmp_path / "out", "--json")
    assert again.json["runs"] == runs and not re.search("Training|Writing|Evaluating", again.err)
    (tmp_path / "s.toml").write_text('log = "orders.csv"\n[prepare]\nmin_cuont = 5')
    assert cli("run", tmp_path / "s.toml").refused("Did you mean 'min_count'")


def test_a_raw_log_may_have_semantic_codes(cli, dataset, study, tmp_path, recipes, monkeypatch):
    monkeypatch.setattr("edge_rec.study.evaluation.time_runs", lambda *_: None)  # It is slow.
    some = [*dataset.sequences.items()][:30]
    rows = (f"{user},{item}" for user, items in some for item in items)
    (tmp_path / "orders.csv").write_text("\n".join(["customer,sku", *rows]))
    flags = ("--item-format", "semantic", "--out", tmp_path / "out")
    found = cli("run", tmp_path / "orders.csv", "--users", 5, *flags, "--json").json
    assert found["runs"][0]["prompt"]["item_format"] == "semantic" and not found["failed"]
    assert found["runs"][0]["provenance"]["training"]["ranker"]["epochs"] == 1
    assert cli("run", study(), *flags).refused("--item-format is not for a TOML file")


def test_seeds_budgets_and_the_studys_folder(cli, study, tmp_path):
    text = 'seed = [0, 1]\nalso_on_llama = []\n[model]\nrecipe = "model.toml"\n'
    path = study(text + "[protocol]\ncutoffs = [3]", "[[variant]]")
    results = api.run_study(path, out := tmp_path / "out")
    values = [
        read_run(f / "runs" / "dense-f16").summary["metrics"]["NDCG@10"]
        for f in (out, out / "seed-1")
    ]
    table = polars.DataFrame(results.rows)
    assert table["seeds_mean"][0] == pytest.approx(sum(values) / 2) and values[0] != values[1]
    assert table["seeds_sd"].to_list() == pytest.approx(
        [abs(values[0] - values[1]) / 2**0.5, 0, 0, 0, 0]
    )
    assert api.compare(out).rows == results.rows and "MRR@3" in table.columns
    spread = f"{sum(values) / 2:.4f} ±{abs(values[0] - values[1]) / 2**0.5:.4f}"
    assert spread in cli("compare", out, "--columns", "over seeds").out
    assert "covers every seed" in cli("compare", out).out
    assert cli("run", path, "--out", out, "--max-size", "1kB").status == 3
