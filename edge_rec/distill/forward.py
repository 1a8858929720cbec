"""The forward pass of training, and its precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.core.machine import cpu_flags


def multiplies_bfloat16(device: str) -> bool:
    """Tell whether the hardware has bfloat16 matmuls. Elsewhere they are emulated, and slow."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and not cpu_flags().isdisjoint({"avx512_bf16", "amx_bf16"})


def learns_in_bfloat16(checkpoint: Checkpoint) -> bool:
    """Tell whether compression takes a model's gradients in bfloat16. Only an LLM gains by it."""
    return checkpoint.is_large and multiplies_bfloat16(checkpoint.device.type)


class _Float32Attention(TorchFunctionMode):
    """Keeps biases and attention at float32 under autocast.

    Qwen2's queries and keys have biases in the hundreds. Rounding them or their product to
    bfloat16 moves attention's logits by whole units, which the engines do not do.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and args[2] is not None:
            return func(*args[:2]) + args[2].float()
        if func is functional.scaled_dot_product_attention:
            with torch.autocast(args[0].device.type, enabled=False):
                return func(*(heads.float() for heads in args), **kwargs)
        return func(*args, **kwargs or {})


@contextmanager
def autocast(device: str, bfloat16: bool) -> Iterator[None]:
    """With `bfloat16`, multiply by the weights at that precision."""
    if not bfloat16:
        yield
        return
    with torch.autocast(device, torch.bfloat16), _Float32Attention():
        yield


def logits_at(model: PreTrainedModel, tokens: Tensor, counted: Tensor, *, bfloat16: bool) -> Tensor:
    # Attention is causal and the padding is on the right, so no attention mask is needed.
    with autocast(model.device.type, bfloat16):
        states = model.model(tokens, use_cache=False).last_hidden_state
        return model.lm_head(states[counted]).float()
