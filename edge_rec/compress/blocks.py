"""Factoring the linear layers of one decoder block."""

from typing import Any

from torch import nn

from edge_rec.checkpoint.factored import FactoredLinear
from edge_rec.compress.calibration import Activations
from edge_rec.compress.lowrank import align, balance, truncate, whitening
from edge_rec.core.families import LINEAR_GROUPS


def factor_block(
    block: nn.Module,
    ranks: dict[str, int],
    dense: Activations | None,
    compressed: Activations | None,
) -> None:
    """Replace the block's linear layers by factors, and move the activations past it.

    `dense` is X, from the original model; without it this is plain SVD. `compressed` is X′,
    from the layers factored so far; with it, each left factor is refitted.
    """
    firsts = [next(iter(group)) for group in LINEAR_GROUPS]
    grams = dense.advance(block, firsts) if dense else {}
    for first, group in zip(firsts, LINEAR_GROUPS, strict=True):
        s = whitening(grams.pop(first)) if dense else None
        drifted = compressed.gram(block, first) if compressed else None
        for name in group:
            layer: Any = block.get_submodule(name)
            weight = layer.weight.double()
            left, right = truncate(weight, s, ranks[name])
            if drifted is not None:
                left = align(weight, left, right, drifted)
            left, right = (factor.float().contiguous() for factor in balance(left, right, s))
            block.set_submodule(name, FactoredLinear(left, right, layer.bias))
    if compressed:
        compressed.advance(block, [])
