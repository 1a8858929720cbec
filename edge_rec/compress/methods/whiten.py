"""`whiten`: truncation under the whitening of each layer's inputs (OD-LLM's steps 1 and 2)."""

from edge_rec.compress.blocks import factor_block
from edge_rec.compress.plan import BlockJob, uniform_plan

plan = uniform_plan


def reduce_block(job: BlockJob) -> None:
    assert job.dense
    grams = job.dense.advance_for_grams(job.block, job.tensor_cache)
    factor_block(job.block, job.ranks, grams, None, job.tensor_cache)
