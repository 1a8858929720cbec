"""The base class of teachers that predict items. It turns their predictions into token targets.

After a prefix of an answer, a token has the summed probability of the items whose paths go on
with it. With the items sorted by path, those under a node of the trie are one range, so every
such sum is a difference of two cumulative sums.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from edge_rec.distill.answers import Answers
from edge_rec.distill.examples import Example
from edge_rec.distill.teachers.teacher import Targets
from edge_rec.prompts.catalog import Ints
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.trie import ROOT
from edge_rec.scoring.fit import ScoringFit

_LEAST = 1e-10
"""Added to every item's probability, so that every prefix has a target."""
_REPLACED_SHARE, _CANDIDATES, _SEQUENCES_AT_ONCE = 0.5, 16, 64
_FOCUS = 0.3
"""A position counts by this power of its prefix's probability, since lists hold likely prefixes."""


class ItemTeacher(ABC):
    """`prompter` and `fit` are the student's, and item numbers are places in its catalogue."""

    equal_levels = False
    """If set, each level of the codes has the same total weight in the loss."""

    def __init__(self, prompter: Prompter, fit: ScoringFit = ScoringFit()) -> None:
        self.answers = answers = Answers(prompter, fit)
        trie, paths = answers.trie, answers.paths
        self._column = answers.tokens.searchsorted(trie.token)
        self._order = np.array(sorted(range(len(paths)), key=paths.__getitem__))
        self._first = np.full(len(trie.token), len(paths))
        """For each node, this is the place in that order of the first item under it."""
        nodes, places = trie.leaf[self._order], np.arange(len(paths))
        while len(nodes):
            np.minimum.at(self._first, nodes, places)
            nodes, places = trie.parent[nodes[nodes != ROOT]], places[nodes != ROOT]

    @abstractmethod
    def item_probabilities(self, histories: Sequence[Sequence[int]]) -> Tensor:
        """Return the next item's distribution after each item of each history, a row each."""

    @torch.no_grad()
    def targets(self, batch: list[Example]) -> Targets:
        answers, at = self.answers, self.answers.positions(batch)
        of_items = self.item_probabilities([each.items[:-1] for each in batch])
        masses = self._masses(of_items.cpu(), at.rows, answers.trie.parent[at.nodes])
        prefixes = masses.sum(1, keepdim=True).clamp(min=1e-30)
        weights = prefixes.clamp(min=1e-6) ** _FOCUS
        groups = answers.trie.depths(at.nodes) * self.equal_levels
        for group in np.unique(groups):
            weights[groups == group] /= weights[groups == group].mean()
        parts = at.counted, torch.from_numpy(answers.tokens), masses.mul_(weights / prefixes)
        counted, tokens, probabilities = (part.to(of_items.device) for part in parts)
        return Targets(counted, tokens, probabilities)

    def resampled(self, sequences: list[list[int]], rng: random.Random) -> list[list[int]]:
        """Return the sequences with some items replaced by likely ones.

        A student learns only at the prefixes of the items that it reads. The log's next item is
        mostly an unlikely one, whose later forks are in nobody's list.
        """
        draws, made = np.random.default_rng(rng.getrandbits(64)), []
        for start in range(0, len(sequences), _SEQUENCES_AT_ONCE):
            part = sequences[start : start + _SEQUENCES_AT_ONCE]
            chances = self.item_probabilities([items[:-1] for items in part])
            likeliest = chances.topk(min(_CANDIDATES, len(self._order)))
            luck = draws.exponential(size=likeliest.values.shape)
            chosen = (likeliest.values.cpu().numpy() / luck).argmax(1)
            drawn = iter(likeliest.indices.cpu().numpy()[np.arange(len(chosen)), chosen].tolist())
            for items in part:
                pairs = zip(items[1:], drawn, strict=False)
                made.append([items[0], *(pair[rng.random() < _REPLACED_SHARE] for pair in pairs)])
        return made

    def _masses(self, of_items: Tensor, rows: Ints, nodes: Ints) -> Tensor:
        """Return (nodes, tokens): the mass of each token after `nodes[n]`, in row `rows[n]`."""
        ordered = of_items[:, self._order].double() + _LEAST
        sums = torch.nn.functional.pad(ordered.cumsum(1), (1, 0)).numpy()
        children, counts = self.answers.trie.children(nodes)
        at, first = np.arange(len(nodes)).repeat(counts), self._first[children]
        masses, own = np.zeros((len(nodes), len(self.answers.tokens)), np.float32), rows[at]
        ends = first + self.answers.trie.below[children]
        masses[at, self._column[children]] = sums[own, ends] - sums[own, first]
        return torch.from_numpy(masses)
