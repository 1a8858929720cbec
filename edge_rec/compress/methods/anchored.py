"""Fitting each layer to what the dense model computes, from what the compressed one provides.

With X a layer's inputs in the dense model and X′ those in the compressed one,
‖WX − W′X′‖² = ‖(W̃ − W′)X′‖² + a constant, where W̃ is the least-squares fit of any rank. So the
best W′ of rank r is W̃ truncated under the whitening of X′.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from edge_rec.compress.blocks import set_factors, set_weight, weight_of
from edge_rec.compress.calibration import Activations
from edge_rec.compress.lowrank import balance, truncate, whitening
from edge_rec.core.families import LINEAR_GROUPS

RIDGE = 0.2
"""Added to X′X′ᵀ, as a share of its own diagonal, so that the samples' noise is not fitted."""


def refit(weight: Tensor, drift: Tensor, s: Tensor) -> Tensor:
    """W̃ = W + W (X − X′)X′ᵀ (SSᵀ)⁻¹, where `drift` is (X − X′)X′ᵀ and SSᵀ is X′X′ᵀ, damped."""
    return weight + torch.cholesky_solve((weight @ drift).T, s).T


def refits(
    original: nn.Module, block: nn.Module, dense: Activations, compressed: Activations
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each layer's name, W̃ and the S of X′. Change the layer in `block` before taking the next."""
    for group in LINEAR_GROUPS:
        first = next(iter(group))
        size = original.get_parameter(f"{first}.weight").shape[1]
        gram, drift = (torch.zeros(size, size, dtype=torch.float64) for _ in range(2))
        streams = dense.inputs(original, [first]), compressed.inputs(block, [first])
        for wanted, found in zip(*streams, strict=True):
            x = found[first].double()
            gram.addmm_(x.T, x, alpha=1 / dense.tokens)
            drift.addmm_((wanted[first] - x).T, x, alpha=1 / dense.tokens)
        gram.diagonal().mul_(1 + RIDGE)
        s = whitening(gram)
        del gram
        for name in group:
            yield name, refit(weight_of(original, name), drift, s), s


def anchor_block(
    original: nn.Module,
    block: nn.Module,
    ranks: dict[str, int],
    dense: Activations,
    compressed: Activations,
) -> None:
    """Factor `block`, a copy of `original`. A layer without a rank is refitted and stays dense."""
    for name, weight, s in refits(original, block, dense, compressed):
        if name in ranks:
            set_factors(block, name, *balance(*truncate(weight, s, ranks[name]), s))
        else:
            set_weight(block, name, weight)
