"""Sampled softmax with log-Q correction.

A step scores a subset S of the V tokens. If token i is in S with probability Qᵢ, then
Σ_{i∈S} exp(logitᵢ − log Qᵢ) is an unbiased estimate of the whole softmax's denominator.

Each token is drawn as a negative with probability q. It is also in S if the batch needs it, so
Qᵢ = 1 − (1 − q) · P(the batch does not need i).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from edge_rec.distill.examples import IGNORED, Example, as_tensors
from edge_rec.prompts.prompter import Prompter

_NEGATIVES = 1536
"""A step scores this many tokens besides those of its batch, however large the catalogue is."""


@dataclass(frozen=True)
class Batch:
    """Holds B examples of length T, with R positions to learn from, scored on S tokens.

    `tokens`, `labels` and `seen` hold places in `ids`.
    """

    ids: Tensor
    """(S,): the scored tokens, rising."""
    offsets: Tensor
    """(S,): −log Q, to add to the logits."""
    tokens: Tensor
    labels: Tensor
    """`tokens` and `labels` are (B, T)."""
    counted: Tensor
    """(B, T): true at the R positions, which have a label and an item at or before them."""
    item_labels: Tensor
    """(B, T): those of them whose label is an item."""
    seen: Tensor
    """(R, T): the items of each one's history, filled up with the token that starts a prompt."""


class SampledSoftmax(nn.Module):
    """Draws each step's tokens. It is a module, so that it follows its model to a device."""

    item_tokens: Tensor
    is_item: Tensor
    shares: Tensor

    def __init__(self, prompter: Prompter, size: int) -> None:
        super().__init__()
        paths = prompter.catalog.paths
        tokens = torch.from_numpy(paths.tokens[paths.starts[:-1]]).long()
        counts = torch.zeros(size)
        counts[tokens] = torch.from_numpy(prompter.catalog.popularity).float()
        self.register_buffer("item_tokens", tokens, persistent=False)
        self.register_buffer("is_item", torch.isin(torch.arange(size), tokens), persistent=False)
        self.register_buffer("shares", counts / counts.sum(), persistent=False)

    def batch(self, examples: list[Example], rng: np.random.Generator | None) -> Batch:
        """Return a batch for learning from labels. Without `rng`, every token is scored.

        A label is itself a random draw, by popularity: n draws miss an item of share s with
        probability exp(−s·n).
        """
        tokens, labels = as_tensors(examples, self.shares.device)
        draws = self.is_item[tokens].sum() + len(tokens)
        not_needed = torch.exp(-self.shares * draws)
        return self._sampled(tokens, labels, self._used(tokens, labels), not_needed, rng)

    def batch_with(self, examples: list[Example], rng: np.random.Generator, also: Tensor) -> Batch:
        """Return a batch for distillation. The examples' tokens and `also` have a Q of 1."""
        tokens, labels = as_tensors(examples, self.shares.device)
        needed = self._used(tokens, labels)
        needed[also] = True
        return self._sampled(tokens, labels, needed, (~needed).float(), rng)

    def _used(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """Return whether each of the V tokens is an input or a label."""
        used = torch.zeros_like(self.is_item)
        used[tokens], used[labels.clamp(min=0)] = True, True
        return used

    def _sampled(
        self,
        tokens: Tensor,
        labels: Tensor,
        needed: Tensor,
        not_needed: Tensor,
        rng: np.random.Generator | None,
    ) -> Batch:
        """Draw the tokens. `needed` marks the batch's own, and `not_needed` is the formula's P."""
        size = len(needed)
        q = min(_NEGATIVES / size, 1) if rng else 1
        drawn = torch.from_numpy(rng.random(size) < q if rng else np.ones(size, bool))
        scored = drawn.to(needed.device) | needed
        ids, place = scored.nonzero()[:, 0], scored.cumsum(0) - 1
        offsets = -torch.log1p(-(1 - q) * not_needed[ids] * self.is_item[ids])

        counted = (labels != IGNORED) & (self.is_item[tokens].cumsum(1) > 0)
        labels = labels.clamp(min=0)
        item_labels, seen = self.is_item[labels] & counted, self._histories(tokens, counted)
        return Batch(ids, offsets, place[tokens], place[labels], counted, item_labels, place[seen])

    def _histories(self, tokens: Tensor, counted: Tensor) -> Tensor:
        example, position = counted.nonzero(as_tuple=True)
        rows = tokens[example]
        earlier = torch.arange(tokens.shape[1], device=tokens.device) <= position[:, None]
        return torch.where(earlier & self.is_item[rows], rows, rows[:, :1])
