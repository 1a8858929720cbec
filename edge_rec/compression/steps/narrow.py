"""Drops feed-forward channels, and if need be attention heads. The model stays dense.

llama.cpp wants every block of one shape, so all are narrowed alike.
"""

import copy
import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.compression.blocks import set_weight
from edge_rec.compression.plan import BlockJob, CompressionJob, CompressionPlan, factored_plan
from edge_rec.compression.steps.refit_and_truncate import refits
from edge_rec.core.errors import UserError

_ROUNDS = 12
"""Channels go in this many rounds, between which their importance is worked out again."""
_FEEDERS = {
    "self_attn.o_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mlp.down_proj": ("mlp.gate_proj", "mlp.up_proj"),
}


def narrowed_config(checkpoint: Checkpoint, keep: float, multiple: int) -> Any:
    """Return the config with the most heads that leaves the feed-forward part 3/4 of its share."""
    config = copy.deepcopy(checkpoint.config)
    width, channels = config.hidden_size, config.intermediate_size
    groups = config.num_key_value_heads
    queries = config.num_attention_heads // groups
    size = checkpoint.shapes["model.layers.0.self_attn.k_proj.weight"][0] // groups
    each_group, each_channel = 2 * (queries + 1) * size * width, 3 * width
    whole = groups * each_group + channels * each_channel

    def channels_beside(count: int) -> int:
        fitting = (Fraction(str(keep)) * whole - count * each_group) // each_channel
        return channels if fitting >= channels else fitting // multiple * multiple

    # transformers wants the heads to divide the width, and llama.cpp's Qwen2 to add up to it.
    fewer = range(groups - 1, 0, -1) if checkpoint.family.may_drop_heads else ()
    counts = [groups, *(count for count in fewer if width % (count * queries) == 0)]
    count = next((c for c in counts if channels_beside(c) >= 0.75 * keep * channels), counts[-1])
    if channels_beside(count) < 1:
        least = math.ceil(1000 * (count * each_group + multiple * each_channel) / whole) / 1000
        raise UserError(
            f"--keep {keep} cannot be met: at its narrowest, this model still keeps {least} of "
            "its layers' parameters. Use a larger --keep, or a method that makes factors."
        )
    config.intermediate_size = channels_beside(count)
    if count < groups:
        config.head_dim, config.num_key_value_heads = size, count
        config.num_attention_heads = count * queries
    return config


def plan(job: CompressionJob, _: CompressionPlan) -> CompressionPlan:
    config = narrowed_config(job.checkpoint, job.options.keep, job.options.rank_multiple)
    return factored_plan(replace(job.checkpoint, config=config), {})


def reduce_block(job: BlockJob) -> None:
    assert job.dense and job.compressed
    original, block = job.load_original(), job.block
    before, after = job.whole.checkpoint.config, job.new_config
    counts = {
        "self_attn.o_proj": (before.num_key_value_heads, after.num_key_value_heads),
        "mlp.down_proj": (before.intermediate_size, after.intermediate_size),
    }
    for name, weight, gram in refits(original, block, job.dense, job.compressed):
        if name in counts:
            groups, count = counts[name]
            chosen = most_needed(weight, gram, groups, count)
            kept = _members(chosen, len(gram) // groups)
            weight = restricted(weight, gram, kept)
            for feeder in _FEEDERS[name]:
                _keep_outputs(block.get_submodule(feeder), chosen, groups)
        set_weight(block, name, weight)
    job.dense.advance(original)
    job.compressed.advance(block)


def restricted(weight: Tensor, gram: Tensor, kept: Tensor) -> Tensor:
    """Return the (m, kept) least-squares fit of WX from the `kept` rows of X alone."""
    return torch.linalg.solve(gram[kept][:, kept], gram[kept] @ weight.T).T


def most_needed(weight: Tensor, gram: Tensor, groups: int, count: int) -> Tensor:
    """Return the `count` groups of inputs, among equal `groups`, that are hardest to replace.

    Dropping the group g and refitting the rest costs tr(W_g [G⁻¹]_gg⁻¹ W_gᵀ).
    """
    size, alive = len(gram) // groups, torch.arange(groups, device=gram.device)
    for rounds in range(_ROUNDS, 0, -1):
        if not (dropped := math.ceil((len(alive) - count) / rounds)):
            break
        kept = _members(alive, size)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram[kept][:, kept]))
        fitted = (inverse @ (gram[kept] @ weight.T)).view(len(alive), size, -1)
        own = inverse.reshape(len(alive), size, len(alive), size).diagonal(dim1=0, dim2=2)
        costs = (fitted * torch.linalg.solve(own.permute(2, 0, 1), fitted)).sum((1, 2))
        alive = alive[costs.argsort(stable=True)[dropped:].sort().values]
    return alive


def _members(groups: Tensor, size: int) -> Tensor:
    return (groups[:, None] * size + torch.arange(size, device=groups.device)).flatten()


def _keep_outputs(layer: nn.Module, chosen: Tensor, groups: int) -> None:
    for name, values in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(values[_members(chosen, len(values) // groups)]))
