import json
import math
import random

import numpy as np
import pytest
from scipy import stats

from edge_rec.report.stats.paired import difference
from tests.support.datasets import tiny_dataset
from tests.support.runs import TOP, file_facts, ranks, write


@pytest.mark.parametrize("others", [1, 4])
def test_the_interval_equals_scipys_paired_test_however_many_rows_there_are(cli, run, others):
    rng = random.Random(0)
    first = [rng.randint(1, 40) for _ in range(3000)]
    second = [max(1, rank + rng.randint(-2, 3)) for rank in first]
    folders = [run("z", first), *(run(f"r{n}", second) for n in range(others))]
    rows = cli("compare", *folders, "--json").json["runs"]
    gains = [[(r <= 10) / math.log2(r + 1) for r in places] for places in (second, first)]
    assert [row["name"] for row in rows] == [folder.name for folder in folders]
    assert "delta" not in rows[0]
    assert rows[1]["delta"] == pytest.approx((sum(gains[0]) - sum(gains[1])) / 3000)
    expected = stats.ttest_rel(*gains).confidence_interval()
    assert rows[1]["delta_ci"] == pytest.approx(list(expected), abs=1e-5)


@pytest.mark.parametrize(("users", "most"), [(100, 1), (3000, 0.975)])
def test_an_interval_holds_the_truth_about_95_times_in_100(users, most):
    rng, held = np.random.default_rng(0), 0
    for _ in range(1500):
        reference = (rng.random(users) < 0.12) * rng.choice([1, 0.63, 0.5, 0.3], users)
        # A row loses 30% of the hits, and gains 0.4 on 2% of the misses.
        draws = rng.random(users)
        other = np.where(reference > 0, reference * (draws > 0.3), 0.4 * (draws < 0.02))
        truth = -0.3 * 0.12 * np.mean([1, 0.63, 0.5, 0.3]) + 0.88 * 0.02 * 0.4
        of_lists = 0.3 * 0.12 * np.mean(np.square([1, 0.63, 0.5, 0.3])) + 0.88 * 0.02 * 0.4**2
        found = difference(reference, other, of_lists=of_lists)
        held += found.low <= truth <= found.high
    assert 0.93 <= held / 1500 <= most


@pytest.mark.parametrize(
    ("users", "hits", "start", "judgement"),
    [
        (3000, 1350, 0, "worse"),
        (3000, 1650, 0, "better"),
        (3000, 1497, 18, "no worse"),
        (3000, 1500, 0, "the same"),
        (3000, 1500, 900, "too few users"),
        (20, 10, 1, "too few users"),
        (20, 0, 0, "too few users"),
    ],
)
def test_worse_no_worse_and_too_few_are_told_apart(cli, run, users, hits, start, judgement):
    folders = run("a", ranks(users, users // 2)), run("b", ranks(users, hits, start))
    assert cli("compare", *folders, "--json").json["runs"][1]["judgement"] == judgement


def test_lists_that_change_while_ndcg_does_not(cli, run):
    other = [*TOP[:6], "21", "22", "23", "24"]
    first = run("a", [1, 2], line=lambda user: {"target_score": -5.0})
    second = run(
        "b", [1, 2], line=lambda user: {"target_score": -6.0 - user, "items": [TOP, other][user]}
    )
    before, after = cli("compare", first, second, "--json").json["runs"]
    assert (after["delta"], after["overlap"], after["target_score_delta"]) == (0, 0.8, -1.5)
    assert (before["coverage"], after["coverage"]) == (10 / 30, 14 / 30)


def test_samples_of_different_sizes_pair_on_their_common_users(cli, run):
    outcome = cli("compare", run("all", [1, 1, 99, 99]), run("some", [1, 3]), "--json")
    row = outcome.json["runs"][1]
    assert (row["delta"], row["paired_users"], row["too_few_users"]) == (-0.25, 2, True)
    assert "different users" in outcome.json["notes"][0]


def test_a_short_run_takes_its_quality_from_the_full_run_of_the_same_file(cli, run):
    swapped = [*TOP[:8], "10", "9"]
    folders = [
        run("dense", ranks(1000, 500), file_facts("dense", 9)),
        run("small", ranks(1000, 400), file_facts("small", 3)),
        run(
            "pi",
            ranks(4, 4),
            file_facts("small", 3, 80, cpu="Pi"),
            lambda u: {"items": [TOP, swapped][u % 2]},
        ),
        run("narrow", ranks(4, 4), file_facts("small", 3), beams=5),
    ]
    _, small, pi, narrow = cli("compare", *folders, "--json").json["runs"]
    assert (pi["users"], pi["delta"], pi["latency_ms"]["p95"]) == (4, 0, 80)
    assert pi["joined"]["quality_from"] == "small"
    assert [pi["joined"][key] for key in ("metrics", "delta_ci")] == [
        small["metrics"],
        small["delta_ci"],
    ]
    assert [pi["agreement"][key] for key in ("users", "overlap", "identical")] == [4, 1, 0.5]
    assert "joined" not in narrow and "joined" not in small


@pytest.mark.parametrize("scoring", ["plain", "catalogue"])
def test_a_run_that_states_no_scoring_was_scored_plainly(cli, run, scoring):
    folders = run("old", [1, 2, 3], file_facts("m", 2)), run("new", [1, 2], file_facts("m", 2))
    for folder, stated in zip(folders, ({}, {"scoring": scoring}), strict=True):
        summary = json.loads((folder / "summary.json").read_text())
        summary["protocol"].pop("scoring", None)
        summary["protocol"] |= stated
        (folder / "summary.json").write_text(json.dumps(summary))
    shown = " ".join(cli("compare", *folders).out.split())
    assert ("takes its quality from old" in shown) == (scoring == "plain")
    for words in ("searched differently", "catalogue scoring"):
        assert (words in shown) == (scoring == "catalogue")


def test_latencies_of_another_engine_are_marked(cli, run):
    folders = (
        run("a", [1], file_facts("a", 9, 12)),
        run("b", [1], file_facts("b", 9, 34, engine="llama")),
    )
    shown = cli("compare", *folders).out
    assert "*34.0" in shown and "*12.0" not in shown and "* On another engine than ggml" in shown
    assert "with edge-rec's scoring" in " ".join(shown.split())


def test_runs_that_measure_different_things_are_refused(cli, run, tmp_path):
    first = run("first", [1])
    assert cli("compare", first, run("a", [1], split="valid")).refused("--split")
    assert cli("compare", first, run("b", [1], exclude_seen=True)).refused("--exclude-seen")
    elsewhere = write(tmp_path / "c", tiny_dataset(users=9), [1])
    assert cli("compare", first, elsewhere).refused("dataset")


def test_a_damaged_run_is_refused(cli, run, tmp_path):
    assert cli("compare", run("cut", [1, 2], {"users": 3})).refused("cut short")
    assert cli("compare", tmp_path).refused("not a run")
    (run("bare", [1]) / "summary.json").write_text(json.dumps({"format_version": 1}))
    assert cli("compare", tmp_path / "bare").refused("damaged")


@pytest.mark.parametrize("altered", ["users.jsonl", "summary.json"])
def test_a_summary_and_lines_that_disagree_are_refused(cli, run, altered):
    path = run("b", [1, 99]) / altered
    path.write_text(path.read_text().replace('"99"', '"1"').replace('@10": 0.5', '@10": 0.6'))
    cause = "has changed" if altered == "users.jsonl" else "HR@10 of summary.json"
    assert cli("compare", run("a", [1, 1]), path.parent).refused(cause)


def test_a_scored_run_says_whether_it_kept_seen_items(cli, data, tmp_path):
    def scored(name, source, *flags):
        lists = tmp_path / source / "users.jsonl"
        return cli("score", lists, "--data", data, "--out", tmp_path / name, *flags)

    def compared(*names):
        return cli("compare", *(tmp_path / name for name in names))

    cli("eval", "markov", "--data", data, "--out", tmp_path / "kept")
    cli("eval", "markov", "--data", data, "--out", tmp_path / "unseen", "--exclude-seen")
    scored("scored-kept", "kept")
    assert compared("unseen", "scored-kept").refused("--exclude-seen")
    assert "seen items kept, edge-rec protocol" in compared("kept", "scored-kept").out
    assert scored("false-claim", "kept", "--exclude-seen").refused("who has seen it")
    scored("stated", "unseen", "--exclude-seen")
    assert compared("kept", "stated").refused("--exclude-seen")
    scored("unstated", "unseen")
    assert "is not known for unstated" in " ".join(compared("kept", "unstated").out.split())


@pytest.mark.parametrize("system", ["Darwin arm64", "Linux aarch64", "Linux x86_64"])
def test_a_latency_at_16_bits_on_arm_has_a_note(cli, run, system):
    machine = {"machine": {"cpu": "c", "system": system}}
    folders = (run(q, [1], file_facts(q, 9, quant=q) | machine) for q in ("f16", "bf16", "q8_0"))
    notes = " ".join(cli("compare", *folders).out.split())
    assert ("these latencies are high: f16, bf16." in notes) == ("x86" not in system)
