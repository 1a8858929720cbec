"""Fits the scale of catalogue scoring, and a constant repeat term, on validation targets.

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

from edge_rec.prompts.catalog import Catalog, Ints
from edge_rec.prompts.trie import ROOT
from edge_rec.scoring.fit import RepeatFit, ScoringFit
from edge_rec.scoring.forks import Floats, Forks, log_softmax_by_group
from edge_rec.scoring.scorer import CatalogueScorer

UNFITTED_SCALE = 0.5
_SCALES = np.arange(10, 201) / 100
LIKELIEST = 3
"""A target counts in full if its first token is among this many."""


class Case(NamedTuple):
    history: list[int]
    target: int
    logits: Floats
    """The model's logits for the children of each fork on the target's path."""


class _Choices(NamedTuple):
    """These are the children of some forks, end to end."""

    counts: Ints
    lifts: Floats
    biases: Floats
    taken: NDArray[np.bool_]
    """This marks the children that count as the target's."""


def constant_repeats(are_repeats: Sequence[bool]) -> RepeatFit:
    """Return the term that is the log of the share of repeats, with one added to avoid 0."""
    term = round(math.log((sum(are_repeats) + 1) / (len(are_repeats) + 1)), 3)
    return RepeatFit.constant(term, catalogue_only=True)


def forks_on_way(forks: Forks, item: int) -> list[int]:
    return [ROOT, *forks.trie.way_to(item)[:-1]]


def _choices(scorer: CatalogueScorer, case: Case) -> _Choices:
    """`scorer` has a scale of 0, so its scores are the part of the logits that no scale changes."""
    trie = scorer.trie
    children, counts = trie.children(np.array(forks_on_way(scorer.forks, case.target)))
    lifts, taken = (
        case.logits - scorer.priors[children],
        np.isin(children, trie.way_to(case.target)),
    )
    biases = scorer.after(case.history).of_children(children, counts, case.logits)
    first = (UNFITTED_SCALE * lifts + biases)[: counts[0]]
    is_unlikely = (-first).argsort().argsort() >= LIKELIEST
    if taken[: counts[0]][is_unlikely].any():
        counts, taken = counts[:1], is_unlikely
    return _Choices(counts, lifts[: len(taken)], biases[: len(taken)], taken)


def fit_scale(catalog: Catalog, unscaled: ScoringFit, cases: list[Case]) -> float:
    scorer = CatalogueScorer(catalog, unscaled)
    parts = zip(*(_choices(scorer, case) for case in cases), strict=True)
    counts, lifts, biases, taken = map(np.concatenate, parts)

    def likelihood(scale: float) -> float:
        chances = np.exp(log_softmax_by_group(scale * lifts + biases, counts)) * taken
        return float(np.log(np.add.reduceat(chances, counts.cumsum() - counts) + 1e-300).sum())

    return float(max(_SCALES, key=likelihood))
