"""HR and NDCG with one relevant item for each user."""

import math
from collections.abc import Sequence

CUTOFFS = (5, 10)
K = max(CUTOFFS)

Rank = int | None
"""From 1. None is a miss."""


def rank_of(target: str, items: Sequence[str | None]) -> Rank:
    """Where a list first names the target. Naming it again earns nothing."""
    return items.index(target) + 1 if target in items else None


def hit(rank: Rank, k: int) -> float:
    return float(rank is not None and rank <= k)


def ndcg(rank: Rank, k: int) -> float:
    return 1 / math.log2(rank + 1) if rank is not None and rank <= k else 0.0


def mean_metrics(ranks: Sequence[Rank]) -> dict[str, float]:
    return {
        f"{name}@{k}": math.fsum(metric(rank, k) for rank in ranks) / len(ranks)
        for name, metric in (("HR", hit), ("NDCG", ndcg))
        for k in CUTOFFS
    }
