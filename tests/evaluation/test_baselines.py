import pytest

from edge_rec.data.dataset import Dataset
from edge_rec.data.split import held_out
from edge_rec.evaluation.baselines.counts import CountRanker, baseline_counts
from edge_rec.evaluation.metrics import METRICS, hits_of, mean_metrics
from edge_rec.evaluation.rankers import Question
from tests.support.datasets import real_dataset


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("instruments", (0.02769, 0.01616, 0.04679, 0.02226)),
        ("games", (0.00621, 0.00397, 0.01027, 0.00526)),
        ("arts", (0.01028, 0.00620, 0.01675, 0.00827)),
    ],
)
def test_popularity_has_its_known_figures(name, expected):
    dataset = real_dataset(name)
    ranker = CountRanker(*baseline_counts(dataset, markov=False), 10, again=False)
    cases = held_out(dataset, "test")
    lists = ranker.rank([Question(case.history) for case in cases], False)
    found = mean_metrics(
        [hits_of(c.targets, top) for c, top in zip(cases, lists, strict=True)], METRICS
    )
    assert [found[metric] for metric in ("HR@5", "NDCG@5", "HR@10", "NDCG@10")] == pytest.approx(
        expected, abs=5e-6
    )


def test_markov_lists_followers_and_then_the_popular_without_seeing_a_target():
    # y and z are held out. The rest has a 4, d 3, b 2, c 1, and after a: b twice, c once.
    sequences = {"1": "ababyz", "2": "acyz", "3": "dddayz"}
    dataset = Dataset("d", {user: tuple(items) for user, items in sequences.items()})
    ranker = CountRanker(*baseline_counts(dataset, markov=True), 10, again=False)
    assert ranker.rank([Question("da"), Question("y")], False) == [list("bcadyz"), list("adbcyz")]
    assert ranker.rank([Question("ba")], True) == [list("cdyz")]
    assert ranker.rank([Question("a", "zdc")], False) == [list("cdz")]


def test_buy_again_lists_the_users_own_items_by_count_and_then_by_recency():
    ranker = CountRanker(list("xaz"), {}, 10, again=True)
    assert ranker.rank([Question("abcbd")], False) == [list("bdcaxz")]
