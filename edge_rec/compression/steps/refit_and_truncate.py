"""Fits each layer to the dense model's outputs, from the compressed model's inputs.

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
from edge_rec.compression.grams import GramSum
from edge_rec.compression.lowrank import damped, decompose, truncate
from edge_rec.compression.plan import BlockJob
from edge_rec.core.families import LINEAR_GROUPS

RIDGE = 0.2
"""The share of X′X′ᵀ's diagonal that is added to it, so that noise is not fitted."""


def refits(
    original: nn.Module, block: nn.Module, dense: Activations, compressed: Activations
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield each layer's name, W̃ and G, the damped X′X′ᵀ. Change the layer before the next.

    W̃ = W + W (X − X′)X′ᵀ G⁻¹.
    """
    for group in LINEAR_GROUPS:
        first = next(iter(group))
        row = original.get_parameter(f"{first}.weight")[0]
        sums, drift = GramSum(len(row), row), row.new_zeros(len(row), len(row))
        streams = dense.inputs(original, first), compressed.inputs(block, first)
        for (wanted, batch), (x, _) in zip(*streams, strict=True):
            shares = batch.counts / dense.tokens
            sums.add_activations(x, shares.sqrt())
            drift.addmm_((wanted - x).T, x * shares[:, None])
        gram = sums.total()
        gram.diagonal().mul_(1 + RIDGE)
        s = torch.linalg.cholesky(gram := damped(gram))
        for name in group:
            weight = weight_of(original, name)
            yield name, weight + torch.cholesky_solve((weight @ as_float64(drift)).T, s).T, gram


def reduce_block(job: BlockJob) -> None:
    """A layer without a rank is refitted and stays dense."""
    assert job.dense and job.compressed
    original = job.load_original()
    for name, weight, gram in refits(original, job.block, job.dense, job.compressed):
        if name in job.ranks:
            factors = truncate(weight, decompose(weight, gram), job.ranks[name])
            set_factors(job.block, name, *factors)
        else:
            set_weight(job.block, name, weight)
    job.dense.advance(original)
    job.compressed.advance(job.block)
