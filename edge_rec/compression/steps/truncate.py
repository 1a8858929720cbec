"""This step replaces each linear layer by the factors of its truncated SVD.

With Gram matrices from an earlier step, it whitens the inputs first. With the compressed model's
inputs, it also refits each left factor to them, which is OD-LLM's progressive alignment.
"""

from functools import partial

from edge_rec.compression.blocks import set_factors, weight_of
from edge_rec.compression.lowrank import align, balance, decompose, truncate, whitening
from edge_rec.compression.plan import BlockJob
from edge_rec.core.families import LINEAR_GROUPS


def reduce_block(job: BlockJob) -> None:
    for group in LINEAR_GROUPS:
        first = next(iter(group))
        s = whitening(job.shared.pop(first)) if first in job.shared else None
        drifted = job.compressed.gram(job.block, first) if job.compressed else None
        for name in group:
            weight = weight_of(job.block, name)
            found = job.tensor_cache.of(name, s is None).get(partial(decompose, weight, s))
            left, right = truncate(weight, s, job.ranks[name], found["vectors"])
            if drifted is not None:
                left = align(weight, left, right, drifted)
            set_factors(job.block, name, *balance(left, right, s))
