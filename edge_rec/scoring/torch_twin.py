"""The scorers' computation in torch, for training. A test holds it equal to `scorer.py`'s.

Its logits give the same probabilities among a node's children as a `Scorer` does.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from edge_rec.prompts.catalog import Ints
from edge_rec.scoring.fit import RepeatFit, ScoringFit
from edge_rec.scoring.forks import Floats
from edge_rec.scoring.repeats import LARGEST_TERM, SeenItems, SeenNodes, seen_items
from edge_rec.scoring.scorer import CatalogueScorer, Scorer

_IMPOSSIBLE = -1e4
"""The logit of a token that is no child of its node. It is finite, so that 0 times it is 0."""
_REPEATS_RATE, _SCALE_RATE = 4.0, 3.0
"""The term's weights and the log of the scale learn at these multiples of the recipe's rate."""


class Choices(NamedTuple):
    """R rows of logits, each of which chooses among the children of one trie node."""

    rows: Ints
    nodes: Ints
    histories: Sequence[Sequence[int]]
    history_of: Ints
    """(R,): the index in `histories` of the history before each choice."""


def terms_of(seen: SeenItems, weights: Tensor) -> Tensor:
    terms = torch.from_numpy(seen.features).to(weights) @ weights
    return terms.clamp(-LARGEST_TERM, LARGEST_TERM)


def log_factors(nodes: SeenNodes, terms: Tensor) -> Tensor:
    unseen, shares = (torch.from_numpy(part).to(terms) for part in (nodes.unseen, nodes.shares))
    groups = torch.from_numpy(nodes.groups).to(terms.device)
    return unseen.index_add(0, groups, shares * terms[nodes.members].exp()).log()


class TorchScorer(nn.Module):
    """A model is trained and distilled through the scoring that it is served with.

    Otherwise the seen items, whose logits the repeat term overrides, would take much of the loss.
    """

    def __init__(self, scorer: Scorer, learned: RepeatFit | None = None) -> None:
        """With `learned`, the repeat term starts from there, and it and the scale are trained."""
        super().__init__()
        self._scorer, repeats = scorer, learned or scorer.fit.repeats
        self._at_forks = scorer if isinstance(scorer, CatalogueScorer) else None
        self._model_weight = repeats.model_weight if repeats else 1.0
        if learned and self._at_forks:
            self.gain = nn.Parameter(torch.zeros(1))
        weights = torch.tensor(repeats.weights if repeats else []) / _REPEATS_RATE
        self.latent = nn.Parameter(weights, requires_grad=bool(learned))

    def _scale(self) -> Tensor | float:
        first = self._scorer.fit.scale
        return first * (_SCALE_RATE * self.gain).exp() if hasattr(self, "gain") else first

    @torch.no_grad()
    def as_fit(self) -> ScoringFit:
        """Return the fit with what was learned. A GGUF file stores its scale in thousandths."""
        scale = max(round(float(self._scale()), 3), 0.001) if self._at_forks else 0.0
        repeats = RepeatFit((_REPEATS_RATE * self.latent).tolist(), self._model_weight)
        return ScoringFit(scale, self._scorer.fit.priors, repeats)

    @property
    def changes_logits(self) -> bool:
        return bool(self._at_forks or len(self.latent))

    def for_choices(self, choices: Choices, tokens: Ints | None) -> Callable[[Tensor], Tensor]:
        """Return the function from the model's logits over `tokens`, or all, to the scored ones."""
        trie = self._scorer.trie

        def places(rows: Ints, nodes: Ints) -> tuple[Tensor, Tensor]:
            own = trie.token[nodes].astype(np.int64)
            columns = own if tokens is None else tokens.searchsorted(own)
            return torch.from_numpy(rows), torch.from_numpy(columns)

        if rescores := bool(self._at_forks) or self._model_weight < 1:
            children, counts = trie.children(choices.nodes)
            of_children = places(choices.rows.repeat(counts), children)
        if adds_term := bool(len(self.latent)):
            seen = seen_items(self._scorer.catalog, choices.histories)
            nodes = self._scorer.counts.along_paths(seen)
            found, of = nodes.among_children(trie.parent, choices.history_of, choices.nodes)
            factors = log_factors(nodes, terms_of(seen, _REPEATS_RATE * self.latent))[found]
            of_seen = places(choices.rows[of], nodes.nodes[found])

        def scored(logits: Tensor) -> Tensor:
            if rescores:
                own = self._of_children(children, logits[of_children].float())
                rows = torch.from_numpy(choices.rows).to(logits.device)
                logits = logits.float().index_fill(0, rows, _IMPOSSIBLE).index_put(of_children, own)
            if adds_term:
                logits = logits.index_put(of_seen, factors.to(logits), accumulate=True)
            return logits

        return scored

    def _of_children(self, children: Ints, logits: Tensor) -> Tensor:
        def at(values: Floats) -> Tensor:
            return torch.from_numpy(values[children]).to(logits)

        if scorer := self._at_forks:
            logits = self._scale() * (logits - at(scorer.priors)) + at(scorer.log_weights)
        if (weight := self._model_weight) < 1:
            logits = weight * logits + (1 - weight) * at(self._scorer.counts.log_shares)
        return logits
