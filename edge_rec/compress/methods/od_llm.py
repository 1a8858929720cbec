"""`od-llm`: whitened truncation, with each left factor refitted to the compressed inputs."""

from edge_rec.compress.blocks import factor_block
from edge_rec.compress.plan import BlockJob, uniform_plan

plan = uniform_plan


def reduce_block(job: BlockJob) -> None:
    assert job.dense and job.compressed
    grams = job.dense.advance_for_grams(job.block, job.tensor_cache)
    factor_block(job.block, job.ranks, grams, job.compressed, job.tensor_cache)
