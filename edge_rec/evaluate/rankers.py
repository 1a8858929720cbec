"""What can be evaluated: a language model, or one of the two baselines."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, Literal, Protocol

from edge_rec.data.dataset import Dataset
from edge_rec.data.split import training_part
from edge_rec.evaluate.metrics import K
from edge_rec.runtime.bundle import read_bundle
from edge_rec.runtime.gguf_file import read_gguf
from edge_rec.runtime.options import Serving
from edge_rec.runtime.recommender import Ranking, Recommender

Baseline = Literal["popularity", "markov"]


class Ranker(Protocol):
    def rank(self, history: Sequence[str], exclude_seen: bool) -> list[str | None]:
        """The top K items. This is the request that is timed, and it never sees the target."""

    def details(self, target: str) -> dict[str, Any]:
        """More keys for the line of the user just ranked."""

    def describe(self) -> dict[str, Any]:
        """Keys for the run's summary."""


class ModelRanker:
    _latest: Ranking

    def __init__(self, path: Path, serving: Serving) -> None:
        file = read_gguf(path)
        self._recommender = Recommender(file, read_bundle(file).prompter, serving)

    def rank(self, history: Sequence[str], exclude_seen: bool) -> list[str | None]:
        self._latest = self._recommender.rank(history, exclude_seen=exclude_seen)
        return [item.id for item in self._latest.items]

    def details(self, target: str) -> dict[str, Any]:
        path_rank, target_score = self._recommender.place_of(target, self._latest)
        return {
            "scores": [item.score for item in self._latest.items],
            "target_score": target_score,
            "path_rank": path_rank,
            "prompt_tokens": len(self._latest.prompt.tokens),
            "dropped_items": self._latest.prompt.dropped,
        }

    def describe(self) -> dict[str, Any]:
        return {"engine": self._recommender.engine.name}


class CountRanker:
    """The items that most often followed the last one, filled up with the most popular."""

    def __init__(self, popular: list[str], followers: dict[str, list[str]]) -> None:
        self._popular, self._followers = popular, followers

    def rank(self, history: Sequence[str], exclude_seen: bool) -> list[str | None]:
        skipped = set(history) if exclude_seen else set()
        candidates = chain(self._followers.get(history[-1], ()), self._popular)
        return list(islice(_unseen(candidates, skipped), K))

    def details(self, target: str) -> dict[str, Any]:
        return {}

    def describe(self) -> dict[str, Any]:
        return {}


def _unseen(items: Iterable[str], seen: set[str]) -> Iterable[str]:
    for item in items:
        if item not in seen:
            seen.add(item)
            yield item


def baseline_counts(name: Baseline, dataset: Dataset) -> tuple[list[str], dict[str, list[str]]]:
    """A CountRanker's arguments, from the training part. Popularity has no followers."""
    sequences = training_part(dataset).values()
    counts = Counter(chain.from_iterable(sequences))
    popular = sorted(dataset.items, key=lambda item: -counts[item])
    followers = defaultdict(list)
    if name == "markov":
        place = {item: number for number, item in enumerate(popular)}
        steps = Counter(chain.from_iterable(map(pairwise, sequences)))
        for before, after in sorted(steps, key=lambda step: (-steps[step], place[step[1]])):
            followers[before].append(after)
    return popular, dict(followers)
