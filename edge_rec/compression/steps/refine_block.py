"""Trains one block to give the dense model's outputs, from the compressed model's inputs.

So a block also makes up for the errors of those before it. A token's error e costs w · eᵀGe, where
G is the Gram matrix of the gradients at the block's output. w is the norm of the token's own
gradient over that of its state, as in `kfac.py`.

Most tokens have a small w. So a step takes the error at a sample of its batch's rows, and the other
rows pass only through the queries, keys and values.
"""

import logging
import random
import time
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edge_rec.compression.batches import Batch, sample_rows
from edge_rec.compression.blocks import block_outputs
from edge_rec.compression.kfac import GRADIENT_SHRINKAGE, shrunk
from edge_rec.compression.plan import BlockJob
from edge_rec.core import progress
from edge_rec.core.time_budget import TimeBudget
from edge_rec.distill.forward import autocast, learns_in_bfloat16

log = logging.getLogger(__name__)

_EPOCHS, _MOST_EPOCHS = 3, 6
"""Without --minutes a block has the first. With them it has as many as fit, up to the second."""
_RATE = 0.025
"""The peak learning rate, as a share of each matrix's size."""
_WARM_UP = 0.05
_PASSES = 3
"""The progress display counts a block's training as this many passes."""
_SAMPLED_ROWS = 128
"""A step takes the error at this many of its batch's rows."""
_HELD_OUT = 16
"""One in this many batches decides whether the trained block is kept."""


class _Case(NamedTuple):
    batch: Batch
    inputs: Tensor
    wanted: Tensor
    norms: Tensor
    """Each row's gradient norm, summed over its tokens."""
    bfloat16: bool


def reduce_block(job: BlockJob) -> None:
    assert job.compressed
    if job.shared:
        _refine(job)
        job.compressed.advance(job.block)


def _refine(job: BlockJob) -> None:
    assert job.dense and job.compressed
    bfloat16, seed = learns_in_bfloat16(job.whole.checkpoint), job.whole.options.seed
    states = zip(job.dense.batches, job.compressed.hidden, job.dense.hidden, strict=True)
    cases = [
        _Case(batch, inputs, wanted, job.shared[f"norms/{n}"].to(wanted), bfloat16)
        for n, (batch, inputs, wanted) in enumerate(states)
    ]
    rng, held = random.Random(seed), len(cases) // _HELD_OUT + 1
    rng.shuffle(cases)
    checks, cases = cases[:held], cases[held:]
    metric = shrunk(job.shared["output gram"], GRADIENT_SHRINKAGE)
    metric = (metric / metric.diagonal().mean()).to(job.whole.checkpoint.device)

    def held_out_error() -> float:
        generator = torch.Generator()
        return sum(_error(job.block, c, metric, len(c.norms), generator).item() for c in checks)

    began, before = time.monotonic(), {n: p.clone() for n, p in job.block.state_dict().items()}
    error = held_out_error()
    # The check is repeated at the end, and then all the samples pass through the block.
    budget = job.budget.less((time.monotonic() - began) * (2 + len(cases) / held))
    if budget.seconds_left <= 0:
        log.warning("Blocks are left unrefined, for lack of time. Raise --minutes.")
    elif cases and error > 0:
        epochs = _MOST_EPOCHS if job.whole.options.minutes else _EPOCHS
        steps = [case for _ in range(epochs) for case in rng.sample(cases, len(cases))]
        _train(job.block, steps, metric * held / error, budget)
        if not held_out_error() < error:
            job.block.load_state_dict(before)


def _error(
    block: nn.Module, case: _Case, metric: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Return a batch's weighted error, estimated from `count` of its rows."""
    rows, weights = sample_rows(case.norms, count, generator)
    wanted = case.wanted[rows]
    weights = weights * case.norms[rows] / wanted.norm(dim=1).clamp(min=1e-12)
    with autocast(wanted.device.type, case.bfloat16):
        errors = block_outputs(block, case.inputs, case.batch, rows) - wanted
        weighted = errors.detach() @ metric * weights[:, None]
    return (weighted * errors).sum()  # The metric is symmetric, so this has half the gradient.


@torch.enable_grad()
def _train(block: nn.Module, steps: list[_Case], metric: Tensor, budget: TimeBudget) -> None:
    """The learning rate falls to 0 with the steps, or with the time if that runs out first."""
    weights = block.requires_grad_(False).parameters()
    matrices = [weight.requires_grad_() for weight in weights if weight.ndim > 1]
    groups = [{"params": [weight], "size": weight.detach().std().item()} for weight in matrices]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
    generator = torch.Generator().manual_seed(0)
    allowed, began, done = budget.seconds_left, time.monotonic(), 0.0
    for step, case in enumerate(steps):
        earlier, done = done, max((step + 0.5) / len(steps), (time.monotonic() - began) / allowed)
        if done >= 1:
            break
        _error(block, case, metric, _SAMPLED_ROWS, generator).backward()
        for group in optimizer.param_groups:
            group["lr"] = _RATE * group["size"] * min(done / _WARM_UP, 1) * (1 - done)
        optimizer.step()
        optimizer.zero_grad()
        progress.advance(_PASSES * (done - earlier))
