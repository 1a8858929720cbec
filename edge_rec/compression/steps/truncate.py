"""Replaces each linear layer by the factors of its truncated SVD.

With Gram matrices from an earlier step, it whitens the inputs first.
"""

from torch import Tensor

from edge_rec.checkpoint.tensor_cache import TensorCache, Tensors
from edge_rec.compression.blocks import set_factors, weight_of
from edge_rec.compression.calibration import DOWN, WHITENING_GRAMS
from edge_rec.compression.lowrank import damped, decompose, decompose_by_outputs, truncate
from edge_rec.compression.plan import BlockJob


def decomposed(name: str, weight: Tensor, grams: Tensors, tensor_cache: TensorCache) -> Tensors:
    """Return a layer's SVD, whitened if there are `grams`."""

    def compute() -> Tensors:
        if not grams:
            return decompose(weight, None)
        gram = grams[WHITENING_GRAMS[name]]
        if name == DOWN:
            return decompose_by_outputs(weight, gram)
        return decompose(weight, damped(gram))

    return tensor_cache.of(name, bool(grams)).get(compute)


def reduce_block(job: BlockJob) -> None:
    for name, rank in job.ranks.items():
        weight = weight_of(job.block, name)
        found = decomposed(name, weight, job.shared, job.tensor_cache)
        set_factors(job.block, name, *truncate(weight, found, rank))
