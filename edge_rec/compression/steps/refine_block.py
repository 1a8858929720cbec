"""This step trains one block to give the dense model's outputs, from the compressed model's inputs.

So a block also makes up for the errors of those before it. A token's error e costs w · eᵀGe, where
G is the Gram matrix of the gradients at the block's output. w is the norm of the token's own
gradient over that of its state, as in `compress/kfac.py`.
"""

import logging
import math
import random
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from edge_rec.compression.kfac import GRADIENT_SHRINKAGE, shrunk
from edge_rec.compression.plan import BlockJob
from edge_rec.core import progress
from edge_rec.core.time_budget import TimeBudget
from edge_rec.distill.forward import autocast, learns_in_bfloat16

log = logging.getLogger(__name__)

_EPOCHS, _MOST_EPOCHS = 3, 6
"""Without --minutes a block has the first. With them it has as many as fit, up to the second."""
_RATE = 0.025
"""This is the peak learning rate, as a share of each matrix's size."""
_WARM_UP = 0.05
_PASSES = 9
"""The progress display counts a block's training as this many passes."""
_STEP_TOKENS = 256
_HELD_OUT = 16
"""One in this many batches decides whether the trained block is kept."""


class _Batch(NamedTuple):
    inputs: Tensor
    positions: Any
    wanted: Tensor
    weights: Tensor
    bfloat16: bool


def reduce_block(job: BlockJob) -> None:
    if not job.shared:
        return
    batches, rng = _batches(job), random.Random(job.whole.options.seed)
    rng.shuffle(batches)
    checks, batches = (
        batches[: len(batches) // _HELD_OUT + 1],
        batches[len(batches) // _HELD_OUT + 1 :],
    )
    metric = shrunk(job.shared["output gram"], GRADIENT_SHRINKAGE)
    metric = (metric / metric.diagonal().mean()).to(job.whole.checkpoint.device)

    began, before = time.monotonic(), {n: p.clone() for n, p in job.block.state_dict().items()}
    error = sum(_error(job.block, batch, metric).item() for batch in checks)
    # The check is repeated at the end, and then all the samples pass through the block.
    budget = job.budget.less((time.monotonic() - began) * (2 + len(batches) / len(checks)))
    if budget.seconds_left <= 0:
        log.warning("Blocks are left unrefined, for lack of time. Raise --minutes.")
    elif batches and error > 0:
        epochs = _MOST_EPOCHS if job.whole.options.minutes else _EPOCHS
        steps = [batch for _ in range(epochs) for batch in rng.sample(batches, len(batches))]
        _train(job.block, steps, metric * len(checks) / error, budget)
        if not sum(_error(job.block, batch, metric).item() for batch in checks) < error:
            job.block.load_state_dict(before)


def _batches(job: BlockJob) -> list[_Batch]:
    assert job.dense and job.compressed
    batches, bfloat16 = [], learns_in_bfloat16(job.whole.checkpoint)
    for n, (inputs, wanted) in enumerate(zip(job.compressed.hidden, job.dense.hidden, strict=True)):
        weights = job.shared[f"norms/{n}"].to(wanted) / wanted.norm(dim=2).clamp(min=1e-12)
        parts = math.ceil(weights.numel() / _STEP_TOKENS)
        chunks = zip(*(whole.chunk(parts) for whole in (inputs, wanted, weights)), strict=True)
        batches += [_Batch(x, job.dense.positions[n], y, w, bfloat16) for x, y, w in chunks]
    return batches


def _error(block: nn.Module, batch: _Batch, metric: Tensor) -> Tensor:
    with autocast(batch.inputs.device.type, batch.bfloat16):
        errors = block(batch.inputs, position_embeddings=batch.positions) - batch.wanted
        weighted = errors.detach() @ metric * batch.weights[..., None]
    return (weighted * errors).sum()  # The metric is symmetric, so this has half the gradient.


@torch.enable_grad()
def _train(block: nn.Module, steps: list[_Batch], metric: Tensor, budget: TimeBudget) -> None:
    """The learning rate falls to 0 with the steps, or with the time if that runs out first."""
    matrices = [
        weight.requires_grad_()
        for weight in block.requires_grad_(False).parameters()
        if weight.ndim > 1
    ]
    groups = [{"params": [weight], "size": weight.detach().std().item()} for weight in matrices]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
    allowed, began, done = budget.seconds_left, time.monotonic(), 0.0
    for step, batch in enumerate(steps):
        earlier, done = done, max((step + 0.5) / len(steps), (time.monotonic() - began) / allowed)
        if done >= 1:
            break
        _error(block, batch, metric).backward()
        for group in optimizer.param_groups:
            group["lr"] = _RATE * group["size"] * min(done / _WARM_UP, 1) * (1 - done)
        optimizer.step()
        optimizer.zero_grad()
        progress.advance(_PASSES * (done - earlier))
