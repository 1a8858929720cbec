"""The verdict on a synthetic study whose rows gain users until it is decided."""

import numpy as np
import pytest
from rich.console import Console

from edge_rec.cli.tables import comparison_view
from edge_rec.report.budgets import Budgets
from edge_rec.report.stats.paired import difference
from edge_rec.report.verdict.sample_size import next_users
from tests.support.studies import LISTS, USERS, Study


@pytest.fixture(scope="module")
def study(dataset, tmp_path_factory):
    return Study(tmp_path_factory.mktemp("usual"), dataset)


@pytest.fixture(scope="module")
def decided(study):
    return study.decided()


def test_only_the_rows_that_the_verdict_is_about_gain_users(decided):
    grown = {row["name"] for row in decided.rows if LISTS < row["users"] < USERS}
    assert grown == {"dense-q8_0", "dense-q4_0", "popularity", "similar"}
    low, high = decided.rows[1]["retained_ci"]
    assert high - low <= 0.05 and decided.verdict["ship"][0]["run"] == "dense-q4_0"
    assert decided.paragraphs[-1].startswith(
        "At about equal bytes, quantization alone (dense-q4_0, 62 MB) keeps more than SVD alone "
        "(fisher-0.5-q8_0, 59 MB), by expected retention"
    )


def test_the_table_has_overlap_and_no_mean_over_other_users_than_the_first_rows(decided):
    with (console := Console(width=80)).capture() as shown:
        console.print(comparison_view(decided, None, 80))
    rows = {line.split()[0]: line.split() for line in shown.get().splitlines()[2:11]}
    assert rows["run"][1:6] == ["users", "NDCG@10", "retained", "expected", "overlap"]
    assert rows["dense-q4_0"][2] == f"{decided.rows[1]['metrics']['NDCG@10']:.4f}"
    assert rows["fisher-0.5-q8_0"][1] == "200" and rows["fisher-0.5-q8_0"][2].endswith("%")
    [ranges] = decided.table.chosen("expected range").columns
    assert ranges.cells[2] == "wide" and "–" in ranges.cells[1]


def test_overlap_decides_where_there_is_no_expected_retention(dataset, tmp_path):
    verdict = Study(tmp_path, dataset).compared(expected=False).verdict
    assert (verdict["ship"][0]["run"], verdict["evidence"]) == ("dense-q4_0", "overlap")
    assert "59 MB), by overlap" in verdict["text"]


@pytest.mark.parametrize("seed", range(4))
def test_a_lucky_sample_does_not_make_a_file_the_best(dataset, tmp_path, seed):
    verdict = Study(tmp_path, dataset, seed).compared(Budgets(size="60MB")).verdict
    assert verdict["best"][0]["run"] == "fisher-0.5-q8_0"


def test_below_a_baseline_it_still_names_the_best_version_and_the_better_method(dataset, tmp_path):
    comparison = Study(tmp_path, dataset, baseline_hits=0.4).compared()
    message, version, methods = comparison.paragraphs
    assert message.startswith("The similar baseline") and not comparison.verdict["ship"]
    assert version.startswith("The best version of this model is dense-q4_0.gguf")
    assert "quantization alone (dense-q4_0, 62 MB) keeps more" in methods


def test_a_tight_loss_budget_asks_for_more_users_but_never_more_than_there_are(study, decided):
    assert study.compared(Budgets(loss="0.5%")).users_to_decide(1500)["dense-q4_0"] == 1500


def test_a_row_with_more_users_than_the_first_is_shown_on_the_first_rows(cli, run):
    shown = cli("compare", run("some", [1, 99]), run("all", [1, 99, 99, 99])).out
    assert shown.count("0.5000") == 4 and "0.2500" not in shown


@pytest.mark.parametrize(("lost", "gained"), [(0.03, 0.025), (0.04, 0), (0.15, 0.08)])
def test_the_interval_holds_the_truth_when_the_sample_stops_at_a_width(lost, gained):
    """A variant loses a share of the reference's hits, and gains some others."""
    rng, held, gains = np.random.default_rng(0), 0, np.array([1, 0.63, 0.5, 0.3])
    of_lists = 0.15 * (lost + gained) * np.mean(gains**2)
    for _ in range(500):
        draws, gain = rng.random(USERS) / 0.15, rng.choice(gains, USERS)
        reference, other = gain * (draws < 1), gain * ((draws > lost) & (draws < 1 + gained))
        users, wanted = 0, LISTS
        while wanted > users:
            found = difference(reference[: (users := wanted)], other[:users], of_lists=of_lists)
            wanted = min(next_users(users, found.retained_half_width), USERS)
        held += abs(found.mean / found.reference + lost - gained) <= found.retained_half_width
    assert held / 500 >= 0.92
