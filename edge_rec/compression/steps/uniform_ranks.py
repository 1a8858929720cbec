"""Lets every layer keep the same share of its parameters, as the paper does."""

from edge_rec.compression.plan import CompressionJob, CompressionPlan, factored_plan, linear_shapes
from edge_rec.compression.ranks import choose_ranks


def plan(job: CompressionJob, _: CompressionPlan) -> CompressionPlan:
    budget = job.options.keep, job.options.rank_multiple
    return factored_plan(job.checkpoint, choose_ranks(linear_shapes(job.checkpoint), *budget))
