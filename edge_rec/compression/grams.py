"""Sums of Gram matrices, at float32's speed and for half the products."""

import torch
from torch import Tensor

from edge_rec.checkpoint.device import as_float64

BAND = 96
"""The upper half is summed in bands of this many rows."""
_LARGE = 10
"""A row is summed at float64 if its norm is over this multiple of the median."""


class GramSum:
    """Σ xxᵀ over the rows x that are added."""

    def __init__(self, size: int, like: Tensor) -> None:
        self._upper, self._large = like.new_zeros(size, size), [like.new_zeros(0, size)]

    def add(self, rows: Tensor) -> None:
        for at in range(0, len(self._upper), BAND):
            self._upper[at : at + BAND, at:].addmm_(rows.T[at : at + BAND], rows[:, at:])

    def add_activations(self, rows: Tensor, scales: Tensor) -> None:
        """Add scaled rows, of which a few may be so large that float32 would lose the others.

        An LLM's activations at its first token can be thousands of times the usual ones.
        """
        norms = rows.norm(dim=1)
        is_large = norms > _LARGE * norms.median()
        self._large.append(rows[is_large] * scales[is_large, None])
        self.add(rows * scales.masked_fill(is_large, 0)[:, None])

    def total(self) -> Tensor:
        """Return the whole sum, at float64."""
        gram, large = as_float64(self._upper), as_float64(torch.cat(self._large))
        for at in range(BAND, len(gram), BAND):
            gram[at:, at - BAND : at] = gram[at - BAND : at, at:].T
        return gram.addmm_(large.T, large)
