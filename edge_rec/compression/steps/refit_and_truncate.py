"""This step fits each layer to the dense model's outputs, from the compressed model's inputs.

With X a layer's inputs in the dense model and X′ those in the compressed one,
‖WX − W′X′‖² = ‖(W̃ − W′)X′‖² + a constant, where W̃ is the least-squares fit of any rank. So the
best W′ of rank r is W̃ truncated under the whitening of X′.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from edge_rec.checkpoint.device import as_float64
from edge_rec.compression.blocks import set_factors, set_weight, weight_of
from edge_rec.compression.calibration import Activations
from edge_rec.compression.lowrank import balance, truncate, whitening
from edge_rec.compression.plan import (
    BlockJob,
)
from edge_rec.core.families import LINEAR_GROUPS

RIDGE = 0.2
"""This share of its own diagonal is added to X′X′ᵀ, so that noise is not fitted."""


def refit(weight: Tensor, drift: Tensor, s: Tensor) -> Tensor:
    """Return W̃ = W + W (X − X′)X′ᵀ (SSᵀ)⁻¹, with `drift` (X − X′)X′ᵀ and SSᵀ the damped X′X′ᵀ."""
    return weight + torch.cholesky_solve((weight @ drift).T, s).T


def refits(
    original: nn.Module, block: nn.Module, dense: Activations, compressed: Activations
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield each layer's name, W̃ and the S of X′. Change the layer before taking the next."""
    for group in LINEAR_GROUPS:
        first = next(iter(group))
        row = as_float64(original.get_parameter(f"{first}.weight")[0])
        gram, drift = (row.new_zeros(len(row), len(row)) for _ in range(2))
        streams = dense.inputs(original, [first]), compressed.inputs(block, [first])
        for wanted, found in zip(*streams, strict=True):
            x = as_float64(found[first])
            gram.addmm_(x.T, x, alpha=1 / dense.tokens)
            drift.addmm_((as_float64(wanted[first]) - x).T, x, alpha=1 / dense.tokens)
        gram.diagonal().mul_(1 + RIDGE)
        s = whitening(gram)
        del gram
        for name in group:
            yield name, refit(weight_of(original, name), drift, s), s


def reduce_block(job: BlockJob) -> None:
    """A layer without a rank is refitted and stays dense."""
    assert job.dense and job.compressed
    original = job.load_original()
    for name, weight, s in refits(original, job.block, job.dense, job.compressed):
        if name in job.ranks:
            set_factors(job.block, name, *balance(*truncate(weight, s, job.ranks[name]), s))
        else:
            set_weight(job.block, name, weight)
    job.dense.advance(original)
