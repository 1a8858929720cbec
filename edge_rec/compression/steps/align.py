"""OD-LLM's progressive alignment.

It refits each left factor to the inputs X′ that the layers compressed before it give. The right
factors stay, so D = right · X′ serves both for the fit and for the layer's outputs after it.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_rec.checkpoint.device import as_float64
from edge_rec.compression.batches import Batch
from edge_rec.compression.blocks import sublayers, weight_of
from edge_rec.compression.lowrank import align
from edge_rec.compression.plan import BlockJob
from edge_rec.core.families import LINEAR_GROUPS


def reduce_block(job: BlockJob) -> None:
    assert job.compressed
    original, hidden = job.load_original(), job.compressed.hidden
    passing = partial(job.compressed.passing, 1 / len(LINEAR_GROUPS))
    for sublayer in sublayers(job.block):
        inputs = ((sublayer.before(hidden[n]), batch) for n, batch in passing())
        _align_layers(job.block, original, sublayer.first, inputs)
        inputs = ((sublayer.mix(sublayer.before(hidden[n]), b), b) for n, b in passing())
        last: Any = job.block.get_submodule(sublayer.last)
        for n, d in enumerate(_align_layers(job.block, original, [sublayer.last], inputs)):
            hidden[n] = hidden[n] + sublayer.after(functional.linear(d, last.left, last.bias))


def _align_layers(
    block: nn.Module, original: nn.Module, names: list[str], inputs: Iterable[tuple[Tensor, Batch]]
) -> list[Tensor]:
    """Refit the left factors of layers that share their `inputs`. Return each batch's Dᵀ."""
    layers: list[Any] = [block.get_submodule(name) for name in names]
    rights = torch.cat([layer.right for layer in layers])
    cross, size, narrow = rights.new_zeros(rights.T.shape), 0.0, list[Tensor]()
    for x, batch in inputs:
        narrow.append(x @ rights.T)
        cross.addmm_(x.T, narrow[-1] * batch.counts[:, None])
        size += (batch.counts @ x.norm(dim=1).square()).item() / x.shape[1]
    parts = as_float64(cross).split([len(layer.right) for layer in layers], 1)
    for name, layer, part in zip(names, layers, parts, strict=True):
        factors = as_float64(layer.left), as_float64(layer.right)
        layer.left.copy_(align(weight_of(original, name), *factors, part, size))
    return narrow
