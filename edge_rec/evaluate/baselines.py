"""The two baselines: popularity, and a first-order Markov chain."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, islice, pairwise
from typing import Literal, get_args

from edge_rec.data.dataset import Dataset
from edge_rec.data.split import training_counts, training_part
from edge_rec.evaluate.metrics import LIST_LENGTH
from edge_rec.evaluate.records import (
    LineDetails,
    WorkerFacts,
)

Baseline = Literal["popularity", "markov"]
BASELINES = get_args(Baseline)


class CountRanker:
    """The items that most often followed the last one, filled up with the most popular."""

    def __init__(self, popular: list[str], followers: dict[str, list[str]]) -> None:
        self._popular, self._followers = popular, followers

    def rank(self, histories: Sequence[Sequence[str]], exclude_seen: bool) -> list[list[str]]:
        return [self._top(history, exclude_seen) for history in histories]

    def _top(self, history: Sequence[str], exclude_seen: bool) -> list[str]:
        skipped = set(history) if exclude_seen else set()
        candidates = chain(self._followers.get(history[-1], ()), self._popular)
        return list(islice(_unseen(candidates, skipped), LIST_LENGTH))

    def details(self, targets: Sequence[str]) -> list[LineDetails]:
        return [{} for _ in targets]

    def describe(self) -> WorkerFacts:
        return {"engine": None}


def _unseen(items: Iterable[str], seen: set[str]) -> Iterable[str]:
    for item in items:
        if item not in seen:
            seen.add(item)
            yield item


def baseline_counts(dataset: Dataset, *, markov: bool) -> tuple[list[str], dict[str, list[str]]]:
    """A CountRanker's arguments, from the training part. Popularity has no followers."""
    sequences = training_part(dataset).values()
    counts = training_counts(dataset)
    popular = sorted(dataset.items, key=lambda item: -counts[item])
    followers = defaultdict(list)
    if markov:
        place = {item: number for number, item in enumerate(popular)}
        steps = Counter(chain.from_iterable(map(pairwise, sequences)))
        for before, after in sorted(steps, key=lambda step: (-steps[step], place[step[1]])):
            followers[before].append(after)
    return popular, dict(followers)
