"""Dropout by hooks, so that the model stays a plain Llama."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

_WRITERS = ("embed_tokens", "o_proj", "down_proj")


def drop(values: Tensor, rate: float, rng: np.random.Generator) -> Tensor:
    kept = torch.from_numpy(rng.random(values.shape, dtype=np.float32) >= rate)
    return values * (kept.to(values.device) / (1 - rate))


@contextmanager
def dropout(model: nn.Module, rate: float, rng: np.random.Generator) -> Iterator[None]:
    """Apply dropout to all that enters the model's residual stream."""
    with ExitStack() as hooks:
        for name, module in model.named_modules() if rate else ():
            if name.endswith(_WRITERS):
                hooks.enter_context(
                    module.register_forward_hook(lambda _, __, y: drop(y, rate, rng))
                )
        yield
