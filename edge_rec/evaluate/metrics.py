"""The ranking metrics, with one relevant item for each user."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

FORMULAS: dict[str, Callable[[int], float]] = {
    "HR": lambda rank: 1.0,
    "NDCG": lambda rank: 1 / math.log2(rank + 1),
}
"""What a target earns at a rank inside the cutoff."""
CUTOFFS = (5, 10)
LIST_LENGTH = max(CUTOFFS)

Rank = int | None
"""From 1. None is a miss."""


@dataclass(frozen=True)
class Metric:
    name: str
    k: int

    def __str__(self) -> str:
        return f"{self.name}@{self.k}"

    def of(self, rank: Rank) -> float:
        return FORMULAS[self.name](rank) if rank is not None and rank <= self.k else 0.0


METRICS = [Metric(name, k) for name in FORMULAS for k in CUTOFFS]
PRIMARY = Metric("NDCG", 10)
"""Differences, verdicts and charts are in this one, and overlap is of its top k."""


def rank_of(target: str, items: Sequence[str | None]) -> Rank:
    """Where a list first names the target. Naming it again earns nothing."""
    return items.index(target) + 1 if target in items else None


def mean_metrics(ranks: Sequence[Rank]) -> dict[str, float]:
    return {str(metric): math.fsum(map(metric.of, ranks)) / len(ranks) for metric in METRICS}
