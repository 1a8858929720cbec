import random

import ir_measures
import pytest

from edge_rec.evaluate.metrics import mean_metrics, rank_of


def test_metrics_equal_ir_measures():
    rng, items = random.Random(0), [str(item) for item in range(25)]
    targets = {str(user): rng.choice(items) for user in range(300)}
    lists = {user: rng.sample(items, rng.randint(1, 14)) for user in targets}
    names = {"HR@5": "Success@5", "HR@10": "Success@10", "NDCG@5": "nDCG@5", "NDCG@10": "nDCG@10"}
    measures = {ours: ir_measures.parse_measure(theirs) for ours, theirs in names.items()}
    expected = ir_measures.calc_aggregate(
        measures.values(),
        {user: {target: 1} for user, target in targets.items()},
        {user: {item: -float(n) for n, item in enumerate(top)} for user, top in lists.items()},
    )
    found = mean_metrics([rank_of(targets[user], lists[user]) for user in targets])
    assert found == pytest.approx({name: expected[measure] for name, measure in measures.items()})


def test_a_target_named_twice_counts_once():
    found = mean_metrics([rank_of("t", ["a", "b", "t", "t"]), rank_of("t", [])])
    assert found == {"HR@5": 0.5, "HR@10": 0.5, "NDCG@5": 0.25, "NDCG@10": 0.25}
