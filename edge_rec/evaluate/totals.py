"""A run's figures, gathered line by line, so that no line has to be kept."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import fsum
from typing import cast

import numpy as np

from edge_rec.evaluate.metrics import LIST_LENGTH, PRIMARY, Rank, mean_metrics, rank_of
from edge_rec.evaluate.records import (
    Figures,
    Line,
    Percentiles,
)
from edge_rec.prompts.matching import FUZZY_THRESHOLD, KINDS

_TIMES = ("latency_ms", "prompt_ms", "search_ms")
_NUMBERS = (*_TIMES, "target_score", "proven", "prompt_tokens", "search_tokens", "dropped_items")


def percentiles(times: Sequence[float]) -> Percentiles:
    p50, p95, p99 = np.percentile(times, [50, 95, 99]).tolist()
    return {"p50": p50, "p95": p95, "p99": p99}


class RunTotals:
    def __init__(self) -> None:
        self.users, self.gain = 0, 0.0
        self._ranks: list[Rank] = []
        self._path_ranks: list[Rank] = []
        self._exact_ranks: list[Rank] = []
        self._columns: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._parsed, self._lengths = Counter[str](), Counter[int]()

    def add(self, line: Line) -> None:
        self._ranks.append(rank := rank_of(line["target"], line["items"]))
        self.users, self.gain = self.users + 1, self.gain + PRIMARY.of(rank)
        self._lengths[len(line["items"])] += 1
        self._parsed.update(line.get("parse"))
        self._exact_ranks.append(line.get("exact_rank", rank))
        if "path_rank" in line:
            self._path_ranks.append(line["path_rank"])
        for key in _NUMBERS:
            if (value := line.get(key)) is not None:
                self._columns[key].append(cast(float, value))

    def costs(self) -> Sequence[float]:
        """Each request's time for a token, or simply its time where tokens are not counted."""
        columns = self._columns
        if "search_tokens" not in columns:
            return columns["latency_ms"]
        tokens = np.add(columns["prompt_tokens"], columns["search_tokens"])
        return (np.asarray(columns["latency_ms"]) / tokens).tolist()

    def figures(self) -> Figures:
        """Keys for the summary: those that the lines have the numbers for."""
        columns = self._columns
        figures: dict[str, object] = {"users": self.users, "metrics": mean_metrics(self._ranks)}
        figures |= {key: percentiles(columns[key]) for key in _TIMES if key in columns}
        for key in ("target_score", "prompt_tokens", "search_tokens"):
            if key in columns:
                figures[f"mean_{key}"] = fsum(columns[key]) / self.users
        if "proven" in columns:
            figures["proven"] = fsum(columns["proven"]) / self.users
        if "dropped_items" in columns:
            figures["shortened_histories"] = int(np.count_nonzero(columns["dropped_items"]))
        if self._path_ranks:
            figures["shared_path_metrics"] = mean_metrics(self._path_ranks)
        if self._parsed:
            figures["parse"] = self._parse_figures()
            figures["exact_match_metrics"] = mean_metrics(self._exact_ranks)
        return cast(Figures, figures)

    def _parse_figures(self) -> dict[str, float]:
        """How well the lists in free text could be read."""
        total, lengths = self._parsed.total(), self._lengths
        return {
            "lines": total,
            **{kind: self._parsed[kind] / max(total, 1) for kind in KINDS},
            "short_lists": sum(lengths[length] for length in range(LIST_LENGTH)) / self.users,
            "empty_lists": lengths[0] / self.users,
            "fuzzy_threshold": FUZZY_THRESHOLD,
        }
