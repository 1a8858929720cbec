"""Drops whole blocks, and refits what is left to the whole model's last state.

A few ways to choose the blocks are tried. Each is refitted on most of the calibration samples,
and the one nearest to the whole model on the rest is kept.
"""

import copy
import logging
import math
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.device import as_float64
from edge_rec.checkpoint.resume import save_tensors
from edge_rec.checkpoint.tensor_cache import Tensors
from edge_rec.checkpoint.weights import HEAD
from edge_rec.compression.calibration import DOWN, Activations
from edge_rec.compression.plan import CompressionJob, CompressionPlan, factored_plan
from edge_rec.core import progress
from edge_rec.core.errors import UserError

log = logging.getLogger(__name__)

_RIDGE = 0.02
"""The ridge as a share of the Gram matrix's diagonal."""
_HELD_OUT = 512
"""The most positions on which the choices are compared."""


class _Choice(NamedTuple):
    divergence: float
    blocks: tuple[int, ...]
    refitted: Tensors
    """The keys are the tensors' names in the whole model."""


def kept_blocks(blocks: int, keep: float) -> int:
    if not (count := math.floor(Fraction(str(keep)) * blocks)):
        raise UserError(
            f"--keep {keep} cannot be met: one of this model's {blocks} blocks is "
            f"{math.ceil(1000 / blocks) / 1000} of its layers' parameters. Use a larger --keep."
        )
    return count


def shallow_config(checkpoint: Checkpoint, count: int) -> object:
    config = copy.deepcopy(checkpoint.config)
    config.num_hidden_layers = count
    for key in ("layer_types", "no_rope_layers"):
        if listed := getattr(config, key, None):
            setattr(config, key, listed[:count])
    return config


def ridge(inputs: Tensor, wanted: Tensor) -> Tensor:
    """Return the M (m, n) of least ‖wanted − inputs·Mᵀ‖², for (tokens, n) inputs, with a ridge."""
    x = as_float64(inputs)
    gram = x.T @ x
    gram.diagonal().add_(_RIDGE * (gram.diagonal() + 0.1 * gram.diagonal().mean()) + 1e-30)
    return torch.linalg.solve(gram, x.T @ as_float64(wanted)).T.to(inputs)


def plan(job: CompressionJob, _: CompressionPlan) -> CompressionPlan:
    count = kept_blocks(job.checkpoint.config.num_hidden_layers, job.options.keep)
    config = shallow_config(job.checkpoint, count)
    return factored_plan(replace(job.checkpoint, config=config), {})


def reduce_model(job: CompressionJob, plan: CompressionPlan, folder: Path) -> CompressionPlan:
    checkpoint, samples = job.checkpoint, job.samples
    shared = job.scored_cache.of(checkpoint.digest, [s.tokens for s in samples], "whole")
    start = Activations(samples, checkpoint)
    whole = shared.get(partial(_whole_pass, checkpoint, start.fork()))
    options = _choices(checkpoint, whole["effects"], plan.config.num_hidden_layers)
    states, each_pass, choices = whole["states"].to(checkpoint.device), 1 / len(options[0]), []
    with progress.task(
        "Choosing the blocks", len(options), "choices", each_pass=each_pass
    ) as update:
        for blocks in options:
            choices.append(_refit_blocks(job, start.fork(), blocks, states))
            update(len(choices), "")
    _, blocks, refitted = min(choices, key=lambda choice: choice.divergence)
    log.info("Kept the blocks %s.", ", ".join(map(str, blocks)))
    tensors = {}
    for name in checkpoint.shapes:
        parts = name.split(".")
        if parts[1] == "layers":
            if int(parts[2]) not in blocks:
                continue
            parts[2] = str(blocks.index(int(parts[2])))
        tensor = refitted[name] if name in refitted else checkpoint.weights.stored(name)
        tensors[".".join(parts)] = tensor
    save_tensors(tensors, folder / "model.safetensors", format="pt")
    if checkpoint.family.is_gemma:  # A block keeps its window, whatever its new place.
        plan.config.layer_types = [checkpoint.config.layer_types[block] for block in blocks]
    plan.config.save_pretrained(folder)
    return replace(plan, blocks=blocks)


def _whole_pass(checkpoint: Checkpoint, stream: Activations) -> Tensors:
    """Return the last states before the items' tokens, and how far each block turns them."""
    blocks, effects = checkpoint.config.num_hidden_layers, list[Tensor]()
    with progress.task("Measuring each block's effect", blocks, "blocks", each_pass=1) as update:
        for index in range(blocks):
            before = stream.before_items()
            stream.advance(checkpoint.block(index))
            effects.append(1 - functional.cosine_similarity(before, stream.before_items()).mean())
            update(index + 1, "")
    return {"states": stream.before_items(), "effects": torch.stack(effects)}


def _choices(checkpoint: Checkpoint, effects: Tensor, count: int) -> list[tuple[int, ...]]:
    """Return the first blocks, those of most effect, evenly spaced ones, and first plus last."""
    last, rotates = len(effects) - 1, checkpoint.family.rotates
    choices = [
        tuple(range(count)),
        tuple(effects.topk(count).indices.sort().values.tolist()),
        tuple(n * len(effects) // count for n in range(count)),
        (*range(count - 1), last),
    ]
    # In some families a block's place decides whether it has RoPE.
    return [
        c for c in dict.fromkeys(choices) if all(rotates(n) == rotates(b) for n, b in enumerate(c))
    ]


def _refit_blocks(
    job: CompressionJob, stream: Activations, blocks: tuple[int, ...], whole: Tensor
) -> _Choice:
    """Refit those blocks: a head of its own by a linear map, and else the last layer."""
    checkpoint = job.checkpoint
    for index in blocks[:-1]:
        stream.advance(checkpoint.block(index))
    last, norm, head = checkpoint.block(blocks[-1]), checkpoint.final_norm(), checkpoint.head()
    channels = None
    if checkpoint.tied:
        channels = torch.cat([x[batch.scored] for x, batch in stream.inputs(last, DOWN)])
    stream.advance(last)
    states = stream.before_items()
    order = torch.randperm(len(states), generator=torch.Generator().manual_seed(0))
    held, fitted = order.tensor_split([min(_HELD_OUT, len(order) // 4)])
    if channels is None:
        own = norm(states)
        change = ridge(own[fitted], (norm(whole) - own)[fitted])
        found = own[held] + own[held] @ change.T
        mapping = torch.eye(len(change)).to(change) + change
        refitted = {HEAD: head.get_parameter("weight") @ mapping}
    elif checkpoint.family.is_gemma:  # A norm follows its last layer, so no linear fit applies.
        found, refitted = norm(states[held]), {}
    else:  # The last norm takes the size away, so each wanted state has that of the actual one.
        sizes = states.norm(dim=1, keepdim=True)
        missing = functional.normalize(whole) - states / sizes
        change = ridge((channels / sizes)[fitted], missing[fitted])
        found = norm(states[held] + channels[held] @ change.T)
        name = f"model.layers.{blocks[-1]}.{DOWN}.weight"
        refitted = {name: checkpoint.weights[name] + change.cpu()}
    own = stream.log_probabilities(head(found), job.answers, held)
    wanted = stream.log_probabilities(head(norm(whole[held])), job.answers, held)
    divergence = functional.kl_div(own, wanted, reduction="sum", log_target=True)
    return _Choice(divergence.item(), blocks, refitted)
