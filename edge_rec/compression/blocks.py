"""Reading and replacing the linear layers of one decoder block."""

from typing import Any

from torch import Tensor, nn

from edge_rec.checkpoint.device import as_float64
from edge_rec.checkpoint.factored import FactoredLinear


def weight_of(block: nn.Module, name: str) -> Tensor:
    return as_float64(block.get_parameter(f"{name}.weight"))


def set_factors(block: nn.Module, name: str, left: Tensor, right: Tensor) -> None:
    layer: Any = block.get_submodule(name)
    left, right = (factor.to(layer.weight).contiguous() for factor in (left, right))
    block.set_submodule(name, FactoredLinear(left, right, layer.bias))


def set_weight(block: nn.Module, name: str, weight: Tensor) -> None:
    layer: Any = block.get_submodule(name)
    layer.weight = nn.Parameter(weight.to(layer.weight).contiguous())
