"""This step gathers the Gram matrix of each layer's inputs in the dense model, for whitening."""

from edge_rec.compression.plan import BlockJob


def reduce_block(job: BlockJob) -> None:
    assert job.dense
    job.shared.update(job.dense.advance_for_grams(job.block, job.tensor_cache))
