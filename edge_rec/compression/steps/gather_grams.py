"""Gathers the Gram matrix of each layer's inputs in the dense model, for whitening."""

from edge_rec.compression.calibration import WHITENING_GRAMS
from edge_rec.compression.plan import BlockJob


def reduce_block(job: BlockJob) -> None:
    assert job.dense
    names = WHITENING_GRAMS.values()
    job.shared.update(job.dense.advance_for_grams(job.block, names, job.tensor_cache))
