"""Intervals where few gains differ, and where users have several cases."""

import numpy as np
import pytest
from scipy import stats

from edge_rec.evaluation.metrics import PRIMARY
from edge_rec.report.stats.paired import difference, variance_of_lists
from tests.support.runs import TOP, file_facts, ranks

SWAPPED = [TOP[1], TOP[0], *TOP[2:]]


def test_nearer_lists_get_a_narrower_interval(cli, run):
    def variant(name, every, items):
        return run(name, ranks(400, 0), line=lambda user: {"items": TOP if user % every else items})

    changed = [("far", 1, SWAPPED), ("near", 20, SWAPPED), ("nearer", 20, [*TOP[:8], "10", "9"])]
    folders = (
        run("a", ranks(400, 0)),
        *(variant(*each) for each in changed),
        variant("same", 1, TOP),
    )
    rows = cli("compare", *folders, "--json").json["runs"][1:]
    far, near, nearer, same = (row["delta_ci"][1] for row in rows)
    assert far > near > nearer > same == 0 and rows[-1]["judgement"] == "the same"


def test_the_same_lists_pass_any_loss(cli, run):
    folders = run("a", ranks(50, 9), file_facts("a", 8)), run("b", ranks(50, 9), file_facts("b", 2))
    verdict = cli("compare", *folders, "--max-loss", "0%", "--json").json["verdict"]
    assert (verdict["ship"][0]["run"], verdict["evidence"]) == ("b", "measured")


@pytest.mark.parametrize("demoted", [0.02, 0.2, 0.8])
def test_it_holds_the_truth_95_times_in_100_on_200_users(demoted):
    """The hardest case: a variant that only ever loses, by dropping some users' first item."""
    rng, held, shares = np.random.default_rng(0), 0, 0.1 / np.arange(1, 11) / 2.929
    worse, gains = [*TOP[1:], "11"], np.array([0, *map(PRIMARY.of, range(1, 11)), 0])
    truth = demoted * shares @ (gains[:10] - gains[1:11])
    for _ in range(150):
        places, changed = (
            1 + rng.choice(11, 200, p=[*shares, 1 - shares.sum()]),
            rng.random(200) < demoted,
        )
        lines = [{"target": str(place) if place < 11 else "", "items": TOP} for place in places]
        pairs = [
            (line, line | {"items": worse} if c else line)
            for line, c in zip(lines, changed, strict=True)
        ]
        after = gains[np.where(changed & (places < 11), places - 1, places)]
        found = difference(gains[places], after, of_lists=variance_of_lists(pairs, PRIMARY))
        held += found.low <= truth <= found.high
    assert held / 150 >= 0.93


def test_a_users_cases_count_as_one_draw():
    first, second = np.random.default_rng(0).random((2, 2000))
    users = np.arange(2000).repeat(4).astype(str).tolist()
    found = difference(first.repeat(4), second.repeat(4), users=users)
    expected = stats.ttest_rel(second, first).confidence_interval()
    assert [found.low, found.high] == pytest.approx(list(expected), abs=1e-4)


def test_an_undecided_comparison_says_how_many_users_would_decide_it(cli, run):
    def compared(times):
        places = ranks(1000, 500) * times, ranks(1000, 500, 100) * times
        return cli(
            "compare", *(run(f"{n}-{times}", p) for n, p in enumerate(places)), "--json"
        ).json

    few = compared(1)
    needed = few["runs"][1]["users_needed"]
    assert f"1-1 {needed:,}" in few["notes"][0]
    assert compared(needed // 1000 - 1)["runs"][1]["judgement"] == "too few users"
    assert compared(needed // 1000 + 2)["runs"][1]["judgement"] == "no worse"


def test_the_change_in_log_p_has_an_interval(cli, run):
    scores = np.random.default_rng(0).normal(-8, 1, (2, 3000)).tolist()
    folders = (
        run(str(n), ranks(3000, 9), line=lambda u, own=own: {"target_score": own[u]})
        for n, own in enumerate(scores)
    )
    found = cli("compare", *folders, "--json").json["runs"][1]["target_score_delta_ci"]
    assert found == pytest.approx(
        list(stats.ttest_rel(*scores[::-1]).confidence_interval()), abs=1e-4
    )


@pytest.mark.parametrize("truth", [0.4, 1, 4])
def test_the_interval_of_retention_holds_far_from_100_percent_too(truth):
    rng, held = np.random.default_rng(0), 0
    for _ in range(500):
        found = difference(*(1.0 * (rng.random(3000) < 0.06 * share) for share in (1, truth)))
        held += abs(1 + found.mean / found.reference - truth) <= found.retained_half_width
    assert 0.92 < held / 500 < 0.98
