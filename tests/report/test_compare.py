import json
import math
import random

import pytest
from scipy import stats

from edge_rec.evaluate.protocol import Protocol
from edge_rec.evaluate.runs import summarise, write_run
from tests.support.datasets import tiny_dataset


@pytest.fixture
def run(dataset, tmp_path):
    """Writes a run in which user n's target has the n-th of `ranks`. Past 10 is a miss."""

    def write(name, ranks, source=dataset, **protocol):
        lines = [
            {"user": str(n), "target": str(rank), "items": [str(i) for i in range(1, 11)]}
            for n, rank in enumerate(ranks)
        ]
        (folder := tmp_path / name).mkdir()
        summary = summarise(name, source, Protocol(**protocol).model_dump(), lines)
        write_run(folder, summary, lines if name != "cut" else lines[1:])
        return folder

    return write


def test_the_difference_and_its_interval_equal_scipys_paired_test(cli, run):
    rng = random.Random(0)
    first = [rng.randint(1, 40) for _ in range(3000)]
    second = [max(1, rank + rng.randint(-2, 3)) for rank in first]
    rows = cli("compare", run("b", first), run("a", second), "--json").json["runs"]
    gains = [[(r <= 10) / math.log2(r + 1) for r in ranks] for ranks in (second, first)]
    assert [row["name"] for row in rows] == ["b", "a"]
    assert "delta" not in rows[0]
    assert rows[1]["delta"] == pytest.approx((sum(gains[0]) - sum(gains[1])) / 3000)
    expected = stats.ttest_rel(*gains).confidence_interval(0.95)
    assert rows[1]["delta_ci"] == pytest.approx(list(expected), abs=1e-5)
    assert not rows[1]["too_few_users"]


def test_samples_of_different_sizes_pair_on_their_common_users(cli, run):
    outcome = cli("compare", run("all", [1, 1, 99, 99]), run("some", [1, 3]), "--json")
    row = outcome.json["runs"][1]
    assert (row["delta"], row["paired_users"], row["too_few_users"]) == (-0.25, 2, True)
    assert "different users" in outcome.json["notes"][0]


def test_runs_that_measure_different_things_are_refused(cli, run):
    first = run("first", [1])
    assert cli("compare", first, run("a", [1], split="valid")).refused("--split")
    assert cli("compare", first, run("b", [1], exclude_seen=True)).refused("--exclude-seen")
    assert cli("compare", first, run("c", [1], tiny_dataset(users=9))).refused("dataset")


def test_a_damaged_run_is_refused(cli, run, tmp_path):
    assert cli("compare", run("cut", [1, 2])).refused("cut short")
    assert cli("compare", tmp_path).refused("not a run")
    (run("bare", [1]) / "summary.json").write_text(json.dumps({"format_version": 1}))
    assert cli("compare", tmp_path / "bare").refused("damaged")
