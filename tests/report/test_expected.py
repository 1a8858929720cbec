"""Expected retention, against the reference's probabilities by transformers."""

import json
import math
import shutil
from collections import Counter

import pytest

from edge_rec import api
from edge_rec.evaluation.runs.folder import read_run
from edge_rec.prompts.options import PromptOptions
from edge_rec.report.budgets import Budgets
from edge_rec.report.stats.allowance import expected_figures
from edge_rec.report.verdict.evidence import evidence_of_small_loss
from tests.support.models import factor, to_gguf
from tests.support.oracles import brute_force_with_term, load_with_transformers, prompter_of


@pytest.fixture(scope="module")
def runs(trained_on_codes, codes_gguf, dataset, data, tmp_path_factory):
    folder, own = tmp_path_factory.mktemp("expected"), PromptOptions()
    factored = factor(trained_on_codes, dataset, folder / "factored", own, method="svd", keep=0.3)
    models = {
        "dense": to_gguf(trained_on_codes, dataset, folder / "dense.gguf", prompt=own),
        "q4": to_gguf(trained_on_codes, dataset, folder / "q4.gguf", "q4_0", own),
        "svd": to_gguf(factored, dataset, folder / "svd.gguf", prompt=own),
        "random": codes_gguf,
        "markov": "markov",
    }
    for name, model in models.items():
        api.evaluate(model, data, folder / name)
    return {name: folder / name for name in models}


def test_it_equals_the_sum_written_out_and_is_only_for_variants(
    runs, trained_on_codes, data, dataset
):
    model, prompter = (
        load_with_transformers(trained_on_codes),
        prompter_of(runs["dense"].with_suffix(".gguf")),
    )
    lines, totals = {name: read_run(runs[name]).lines for name in ("dense", "svd")}, Counter()
    for user, items in dataset.sequences.items():
        scores = brute_force_with_term(model, prompter, items[:-1])
        for name, own in lines.items():
            for rank, item in enumerate(own[user]["items"], 1):
                totals[name] += math.exp(scores[item]) / math.log2(rank + 1)
    rows = {row["run"]: row for row in api.compare(runs.values(), data=data).rows}
    assert rows["svd"]["expected_retained"] == pytest.approx(
        totals["svd"] / totals["dense"], abs=1e-4
    )
    assert (
        rows["svd"]["expected_low"]
        < rows["svd"]["expected_retained"]
        < rows["q4"]["expected_retained"]
        <= 1
    )
    assert [rows[name]["expected_retained"] for name in ("dense", "random", "markov")] == [None] * 3


def test_it_is_withheld_if_the_reference_does_not_fit_its_hits(cli, runs, data):
    said = cli("compare", runs["random"], runs["random"], "--data", data, "--json").json
    assert "expected_retained" not in said["runs"][1]
    assert any("withheld" in note and "do not fit its hits" in note for note in said["notes"])


def test_a_verdict_rests_on_it_where_hits_cannot_decide(cli, runs, data):
    command = ("compare", runs["dense"], runs["q4"], "--max-size", 200_000, "--max-loss", "1%")
    assert cli(*command).status == 3
    verdict = cli(*command, "--data", data, "--json").json["verdict"]
    assert (verdict["ship"][0]["file"], verdict["evidence"]) == ("q4.gguf", "expected")
    assert "is expected to lose under 1%" in verdict["text"]


def test_a_studys_folder_keeps_it_while_its_runs_are_unchanged(cli, runs, data, tmp_path):
    folders = [shutil.copytree(runs[n], tmp_path / "runs" / n) for n in ("dense", "q4", "svd")]
    stored = cli("compare", runs["dense"], *folders[1:], "--data", data, "--json").json
    (tmp_path / "comparison.json").write_text(json.dumps(stored))
    assert cli("compare", tmp_path, "--json").json["runs"] == stored["runs"]
    earlier = json.loads(json.dumps(stored))
    for row in earlier["runs"][1:]:  # Version 0.1.0's interval had no allowance.
        row["expected_retained_ci"] = row.pop("expected_sampling_ci")
    (tmp_path / "comparison.json").write_text(json.dumps(earlier))
    assert cli("compare", tmp_path, "--json").json["runs"] == stored["runs"]
    shutil.rmtree(folders[2])
    api.evaluate(runs["q4"].with_suffix(".gguf"), data, folders[2])
    rows = cli("compare", tmp_path, "--json").json["runs"]
    assert ["expected_retained" in row for row in rows] == [False, True, False]


@pytest.mark.parametrize(
    ("sampling", "measured", "has_term"),
    [
        ((0.946, 0.954), (0.89, 0.936), False),
        ((0.978, 0.982), (0.991, 0.991), False),
        ((0.896, 0.912), (0.717, 0.717), False),
        ((0.943, 0.955), (0.926, 0.926), True),
        ((0.978, 0.984), (0.993, 0.993), True),
    ],
)
def test_the_interval_holds_measured_figures_that_sampling_alone_missed(
    sampling, measured, has_term
):
    figures = expected_figures(sum(sampling) / 2, [*sampling], 1000, has_term=has_term)
    low, high = figures["expected_retained_ci"]
    assert low <= measured[0] <= measured[1] <= high


def test_hits_overrule_it():
    row = {"judgement": "worse", "reference_mean": 0.1, "expected_retained_ci": [0.991, 1]}
    row |= {"paired_users": 1000, "delta": -0.002}
    assert evidence_of_small_loss(row | {"delta_ci": [-0.003, -0.0001]}, Budgets()) == "expected"
    assert evidence_of_small_loss(row | {"delta_ci": [-0.006, -0.003]}, Budgets()) is None


def test_the_references_file_must_be_there(cli, runs, data, tmp_path):
    moved = shutil.copytree(runs["dense"], tmp_path / "a" / "dense")
    assert cli("compare", moved, runs["q4"], "--data", data).refused("no longer at")
    assert cli("compare", runs["dense"], runs["q4"], "--data", "shop").refused("not on this --data")


def test_a_small_measured_loss_does_not_overrule_high_overlap_but_a_large_one_does():
    row = {"judgement": "worse", "reference_mean": 0.1, "paired_users": 1000, "delta": -0.0024}
    row |= {"overlap": 0.91, "expected_retained": 0.99, "delta_ci": [-0.0045, -0.0003]}
    assert evidence_of_small_loss(row, Budgets()) == "overlap"
    assert evidence_of_small_loss(row, Budgets(loss="2%")) is None
    assert evidence_of_small_loss(row | {"delta_ci": [-0.006, -0.003]}, Budgets()) is None
