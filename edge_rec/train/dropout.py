"""Dropout on all that enters the residual stream, by hooks, so the model stays a plain Llama."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

_WRITERS = ("embed_tokens", "o_proj", "down_proj")


class Dropout:
    def __init__(self, model: nn.Module, rate: float) -> None:
        self._model, self._rate = model, rate
        self.seed(0)

    def __enter__(self) -> Self:
        modules = self._model.named_modules() if self._rate else ()
        writers = [module for name, module in modules if name.endswith(_WRITERS)]
        self._hooks = [module.register_forward_hook(self._drop) for module in writers]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def seed(self, *numbers: int) -> None:
        self._rng = np.random.default_rng(numbers)

    def _drop(self, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        if not module.training:
            return output
        draws = self._rng.random(output.shape, dtype=np.float32)
        return output * (torch.from_numpy(draws >= self._rate).to(output.device) / (1 - self._rate))
