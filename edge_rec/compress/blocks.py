"""The paper's methods on one decoder block."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from edge_rec.checkpoint.factored import FactoredLinear
from edge_rec.checkpoint.tensor_cache import TensorCache
from edge_rec.compress.calibration import Activations
from edge_rec.compress.lowrank import align, balance, decompose, truncate, whitening
from edge_rec.core.families import LINEAR_GROUPS


def factor_block(
    block: nn.Module,
    ranks: dict[str, int],
    grams: dict[str, Tensor] | None,
    compressed: Activations | None,
    tensor_cache: TensorCache,
) -> None:
    """Replace the block's linear layers by factors.

    `grams` are of X, from the original model; without them this is plain SVD. `compressed` is
    X′, from the layers factored so far; with it, each left factor is refitted.
    """
    for group in LINEAR_GROUPS:
        first = next(iter(group))
        s = None if grams is None else whitening(grams.pop(first))
        drifted = compressed.gram(block, first) if compressed else None
        for name in group:
            weight = weight_of(block, name)
            found = tensor_cache.of(name, s is None).get(partial(decompose, weight, s))
            left, right = truncate(weight, s, ranks[name], found["vectors"])
            if drifted is not None:
                left = align(weight, left, right, drifted)
            set_factors(block, name, *balance(left, right, s))


def weight_of(block: nn.Module, name: str) -> Tensor:
    return block.get_parameter(f"{name}.weight").double()


def set_factors(block: nn.Module, name: str, left: Tensor, right: Tensor) -> None:
    layer: Any = block.get_submodule(name)
    factors = left.float().contiguous(), right.float().contiguous()
    block.set_submodule(name, FactoredLinear(*factors, layer.bias))


def set_weight(block: nn.Module, name: str, weight: Tensor) -> None:
    block.get_submodule(name).weight = nn.Parameter(weight.float().contiguous())
