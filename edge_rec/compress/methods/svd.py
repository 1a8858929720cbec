"""`svd`: each weight truncated by itself, whatever its inputs."""

from edge_rec.compress.blocks import factor_block
from edge_rec.compress.plan import BlockJob, uniform_plan

plan = uniform_plan


def reduce_block(job: BlockJob) -> None:
    if job.dense:  # For the head's factors.
        job.dense.advance(job.block)
    factor_block(job.block, job.ranks, None, None, job.tensor_cache)
