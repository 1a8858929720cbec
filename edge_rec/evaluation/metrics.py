"""Compute ranking metrics. With several targets, HR and MRR use the first hit, as in trec_eval."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

FORMULAS: dict[str, Callable[[int], float]] = {
    "HR": lambda rank: 1.0,
    "NDCG": lambda rank: 1 / math.log2(rank + 1),
    "MRR": lambda rank: 1 / rank,
    "Recall": lambda rank: 1.0,
}
"""What a target earns at a rank inside the cutoff."""
CUTOFFS = (5, 10)

Rank = int | None
"""Ranks count from 1, and None is a miss."""


class Hits(NamedTuple):
    ranks: tuple[int, ...]
    """The ranks of the targets that a list names, in ascending order."""
    targets: int = 1


@dataclass(frozen=True)
class Metric:
    name: str
    k: int

    def __str__(self) -> str:
        return f"{self.name}@{self.k}"

    @classmethod
    def named(cls, text: str) -> "Metric":
        parts = re.fullmatch(r"([A-Z]+)@([1-9]\d{0,3})", text.strip().upper())
        names = {name.upper(): name for name in FORMULAS}
        if not parts or parts[1] not in names:
            raise ValueError(f"a metric is {', '.join(FORMULAS)} with a cutoff, such as NDCG@10")
        return cls(names[parts[1]], int(parts[2]))

    def of(self, rank: Rank) -> float:
        return FORMULAS[self.name](rank) if rank is not None and rank <= self.k else 0.0

    def of_hits(self, hits: Hits) -> float:
        if self.name == "Recall":
            return sum(map(self.of, hits.ranks)) / hits.targets
        if self.name != "NDCG":
            return self.of(min(hits.ranks, default=None))
        ideal = sum(map(self.of, range(1, min(hits.targets, self.k) + 1)))
        return sum(map(self.of, hits.ranks)) / ideal


METRICS = [Metric(name, k) for name in ("HR", "NDCG") for k in CUTOFFS]
"""Every run has these."""
PRIMARY = Metric("NDCG", 10)
"""Differences, verdicts and charts are in this one, unless the protocol names another."""


def primary_of(protocol: Mapping[str, object]) -> Metric:
    return Metric.named(str(protocol.get("metric") or PRIMARY))


def metrics_of(protocol: Mapping[str, object]) -> list[Metric]:
    """Return a run's metrics. With one target Recall is HR, so it is left out unless asked for."""
    primary = primary_of(protocol)
    cutoffs = {*cast(Sequence[int], protocol.get("cutoffs") or CUTOFFS), primary.k}
    names = [name for name in FORMULAS if name != "Recall" or name == primary.name]
    every = (Metric(name, k) for name in names for k in sorted({*cutoffs, *CUTOFFS}))
    return [metric for metric in every if metric.k in cutoffs or metric in METRICS]


def shown_metrics(protocol: Mapping[str, object]) -> list[Metric]:
    """Return a table's metrics, with MRR only if the protocol asks for it or for cutoffs."""
    usual = (*METRICS, primary_of(protocol))
    return [metric for metric in metrics_of(protocol) if protocol.get("cutoffs") or metric in usual]


def rank_of(target: str, items: Sequence[str | None]) -> Rank:
    """Return the rank at which a list first names the target."""
    return items.index(target) + 1 if target in items else None


def hits_of(targets: Collection[str], items: Sequence[str | None]) -> Hits:
    return Hits(tuple(sorted(items.index(t) + 1 for t in targets if t in items)), len(targets))


def with_targets_for_twins(
    items: Sequence[str | None], targets: Sequence[str], answers: Mapping[str, int]
) -> list[str | None]:
    """Return a list with a target in place of any item that has its answer, a code or a title."""
    target_of = {answers[target]: target for target in targets if target in answers}
    return [item and target_of.get(answers.get(item, -1), item) for item in items]


def hit_at(rank: Rank) -> Hits:
    return Hits(() if rank is None else (rank,))


def mean_metrics(hits: Sequence[Hits], metrics: Sequence[Metric]) -> dict[str, float]:
    distinct, means = set(hits), {}
    for metric in metrics:
        gains = {each: metric.of_hits(each) for each in distinct}
        means[str(metric)] = math.fsum(map(gains.__getitem__, hits)) / len(hits)
    return means
