"""Fits the scale of catalogue scoring, and its term for seen items, on validation targets.

An untuned model mostly copies titles from the history. That finds items like the user's own, but
it is wrong about the seen items themselves, and says nothing of most targets. The plain likelihood
would answer with a scale so low that the list is the most popular items. So a seen item's
probability is multiplied by the share of the targets that are repeats, and the likelihood is
censored: a target whose first token is not among the likeliest counts only as "none of those".
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_rec.prompts.catalog import Ints
from edge_rec.scoring.forks import Floats, Forks, log_softmax_by_group
from edge_rec.prompts.trie import ROOT

UNFITTED_SCALE = 0.5
_SCALES = np.arange(10, 201) / 100
LIKELIEST = 3
"""A target counts in full if its first token is among this many."""


class Case(NamedTuple):
    history: list[int]
    target: int
    lifts: Floats
    """These are z − log p(token | prefix alone), for the children of each fork on its way."""


class _Choices(NamedTuple):
    """These are the children of some forks, end to end."""

    counts: Ints
    lifts: Floats
    biases: Floats
    taken: NDArray[np.bool_]
    """This marks the children that count as the target's."""


def seen_term(are_repeats: Sequence[bool]) -> float:
    """Return the log of the share of repeats, with one added so that it is never 0."""
    return round(math.log((sum(are_repeats) + 1) / (len(are_repeats) + 1)), 3)


def forks_on_way(forks: Forks, item: int) -> list[int]:
    return [ROOT, *forks.trie.way_to(item)[:-1]]


def _choices(forks: Forks, term: float, case: Case) -> _Choices:
    trie, weights = forks.trie, forks.weights.copy()
    for item in set(case.history):
        weights[trie.way_to(item)] += math.expm1(term) * forks.catalog.weights[item]
    children, counts = trie.children(np.array(forks_on_way(forks, case.target)))
    taken, biases = np.isin(children, trie.way_to(case.target)), np.log(weights[children])
    first = (UNFITTED_SCALE * case.lifts + biases)[: counts[0]]
    is_unlikely = (-first).argsort().argsort() >= LIKELIEST
    if taken[: counts[0]][is_unlikely].any():
        counts, taken = counts[:1], is_unlikely
    return _Choices(counts, case.lifts[: len(taken)], biases[: len(taken)], taken)


def fit_scale(forks: Forks, term: float, cases: list[Case]) -> float:
    parts = zip(*(_choices(forks, term, case) for case in cases), strict=True)
    counts, lifts, biases, taken = map(np.concatenate, parts)

    def likelihood(scale: float) -> float:
        chances = np.exp(log_softmax_by_group(scale * lifts + biases, counts)) * taken
        return float(np.log(np.add.reduceat(chances, counts.cumsum() - counts) + 1e-300).sum())

    return float(max(_SCALES, key=likelihood))
