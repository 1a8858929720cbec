import random

import ir_measures
import pytest

from edge_rec.evaluation.metrics import METRICS, hits_of, mean_metrics, metrics_of

THEIR_NAMES = {"HR": "Success", "NDCG": "nDCG", "MRR": "RR"}


@pytest.mark.parametrize("most_targets", [1, 12])
def test_metrics_equal_ir_measures(most_targets):
    rng, items = random.Random(0), [str(item) for item in range(40)]
    targets = {str(user): rng.sample(items, rng.randint(1, most_targets)) for user in range(300)}
    lists = {user: rng.sample(items, rng.randint(1, 24)) for user in targets}
    metrics = metrics_of({"cutoffs": [1, 5, 20]})
    measures = {str(m): ir_measures.parse_measure(f"{THEIR_NAMES[m.name]}@{m.k}") for m in metrics}
    expected = ir_measures.calc_aggregate(
        measures.values(),
        {user: dict.fromkeys(own, 1) for user, own in targets.items()},
        {user: {item: -float(n) for n, item in enumerate(top)} for user, top in lists.items()},
    )
    found = mean_metrics([hits_of(targets[user], lists[user]) for user in targets], metrics)
    assert found == pytest.approx({name: expected[measure] for name, measure in measures.items()})
    assert len(found) == 12


def test_a_target_named_twice_counts_once():
    found = mean_metrics([hits_of("t", ["a", "b", "t", "t"]), hits_of("t", [])], METRICS)
    assert found == {"HR@5": 0.5, "HR@10": 0.5, "NDCG@5": 0.25, "NDCG@10": 0.25}
