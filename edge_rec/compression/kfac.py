"""Low-rank factors that are best under a Kronecker-factored Fisher matrix (KFAC).

W is (m, n). With A = SSᵀ the Gram matrix of its inputs x, and G = RᵀR that of the gradients g at
its output, a change ΔW costs about ‖R ΔW S‖². So the best W′ of rank r is R⁻¹ [R W S]ᵣ S⁻¹, and the
dropped σ² of RWS estimate the loss, on one scale for all layers.

Only Gram matrices of the narrower side are needed. If m ≤ n, the left singular vectors U of RWS are
those of R (W A Wᵀ) Rᵀ, where W A Wᵀ is the Gram matrix of the outputs. Then W′ = R⁻¹U · UᵀRW.
If m > n, the same holds for Wᵀ, with x and g in each other's place.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from edge_rec.checkpoint.device import as_float64
from edge_rec.compression.batches import sample_rows
from edge_rec.compression.grams import GramSum
from edge_rec.compression.lowrank import balance

INPUT_SHRINKAGE, GRADIENT_SHRINKAGE = 0.01, 0.1
"""Each Gram matrix is moved towards its mean diagonal by this share."""
_SAMPLED_ROWS = 160
"""How many of a batch's rows are summed."""
_TINY = 1e-30


class Factors(NamedTuple):
    """The leading components of a layer, with the most important first."""

    left: Tensor
    right: Tensor
    sigma: Tensor
    """The RMS of each component's output. The columns of `left` have unit length."""
    energy: Tensor
    """All the σ² of RWS."""

    def truncated(self, rank: int) -> tuple[Tensor, Tensor]:
        return balance(self.left[:, :rank], self.right[:rank], self.sigma[:rank])


def shrunk(gram: Tensor, share: float) -> Tensor:
    made = (1 - share) * gram
    made.diagonal().add_(share * gram.diagonal().mean() + _TINY)
    return made


class LayerStatistics:
    """Sums what `factors` needs of one layer, over the calibration tokens.

    A token's input counts by ‖g‖/‖x‖. So the tokens that no item's score depends on count little,
    and so does the first token, whose activations are huge.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.is_tall, size = weight, len(weight) > weight.shape[1], min(weight.shape)
        self._inputs, self._gradients = (GramSum(size, weight) for _ in range(2))
        self._input_square = self._gradient_square = self._weights = 0.0
        self._generator = torch.Generator().manual_seed(0)

    def add(
        self, x: Tensor, y: Tensor, at_input: Tensor | None, at_output: Tensor, counts: Tensor
    ) -> None:
        """Add a batch's inputs, outputs without the bias, and the gradients at both.

        A row has `counts` tokens and the sum of their gradients. Those have independent signs, so
        their squares add up. Only a sample of the rows is summed, since most gradients are small.
        """
        norms = at_output.norm(dim=1, dtype=counts.dtype) * counts.sqrt()
        norms *= x.any(dim=1)  # No change of the weight reaches a token whose input is zero.
        rows, scales = sample_rows(norms, _SAMPLED_ROWS, self._generator)
        x, gradients = x[rows].to(scales), (at_output if at_input is None else at_input)[rows]
        sizes = x.norm(dim=1)
        weights = scales * norms[rows] / sizes.clamp(min=1e-12)
        self._inputs.add((x if self.is_tall else y[rows]) * weights.sqrt()[:, None])
        self._gradients.add(gradients * scales.sqrt()[:, None])
        self._input_square += (weights @ sizes.square()).item() / x.shape[1]
        self._gradient_square += (norms.square() / counts).sum().item() / y.shape[1]
        self._weights += weights.sum().item()

    def factors(self, tokens: float) -> Factors:
        """Return the components up to the rank at which factors stop being smaller."""
        weight, total = as_float64(self.weight), self._weights + _TINY
        inputs, gradients = self._inputs.total() / total, self._gradients.total() / tokens
        rank = weight.numel() // sum(weight.shape)
        if self.is_tall:
            floor = self._gradient_square / tokens
            seen = gradients.lerp(floor * weight.T @ weight, GRADIENT_SHRINKAGE)
            right, left, energy = _best(weight.T, seen, shrunk(inputs, INPUT_SHRINKAGE), rank)
            left, right, sigma = left.T, right.T, torch.ones_like(energy[:rank])
        else:
            seen = inputs.lerp(self._input_square / total * weight @ weight.T, INPUT_SHRINKAGE)
            left, right, energy = _best(weight, seen, shrunk(gradients, GRADIENT_SHRINKAGE), rank)
            sigma = energy[:rank].sqrt()
        lengths = left.norm(dim=0).clamp(min=_TINY)
        return Factors(left / lengths, right * lengths[:, None], sigma * lengths, energy)


def _best(
    weight: Tensor, outputs: Tensor, metric: Tensor, rank: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return R⁻¹U, UᵀRW and σ², from the Gram matrix of a wide W's `outputs`. `metric` is RᵀR."""
    r = torch.linalg.cholesky(metric, upper=True)
    energy, vectors = torch.linalg.eigh(r @ outputs @ r.T)
    leading = vectors.flip(1)[:, :rank]
    left = torch.linalg.solve_triangular(r, leading, upper=True)
    return left, (leading.T @ r) @ weight, energy.flip(0).clamp(min=0)
