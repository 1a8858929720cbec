"""Lets Gemma 3's blocks be called one at a time, as a Llama's are.

Its blocks are of two kinds. Most attend within a sliding window, and have a RoPE of their own.
transformers' whole model gives each block its kind's RoPE and mask. Here a block takes the
positions, and makes both itself.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

SLIDING, FULL = "sliding_attention", "full_attention"


def positions_alone(_: Tensor, positions: Tensor) -> Tensor:
    """Return what a block from `taking_positions` wants as its `position_embeddings`."""
    return positions


def taking_positions(block: nn.Module, rotary: nn.Module, config: Any, index: int) -> nn.Module:
    hook = partial(_by_kind, rotary, config.layer_types[index], config.sliding_window)
    block.get_submodule("self_attn").register_forward_pre_hook(hook, with_kwargs=True)
    return block


def _by_kind(
    rotary: nn.Module,
    kind: str,
    window: int,
    _: nn.Module,
    inputs: tuple[()],
    named: dict[str, Any],
) -> tuple[tuple[()], dict[str, Any]]:
    positions, mask = named["position_embeddings"], named.get("attention_mask")
    if kind == SLIDING and positions.max() >= window:
        behind = (positions[:, :, None] - positions[:, None, :])[:, None]
        mask = (behind < window) & (behind >= 0 if mask is None else mask)
    turns = rotary(named["hidden_states"], positions, kind)
    return inputs, named | {"position_embeddings": turns, "attention_mask": mask}


def materialise_scale(embedding: Any, device: torch.device) -> None:
    """Give an embedding that was built without memory its scale, which no checkpoint stores."""
    embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale).to(device)
