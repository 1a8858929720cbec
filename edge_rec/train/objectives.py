"""What training lowers."""

from typing import Protocol

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from edge_rec.train.examples import IGNORED, Example, as_tensors


class Objective(Protocol):
    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        """The mean over the batch's tokens, when the share `done` of the schedule has passed.

        All chance comes from `rng`, so that a run can resume.
        """

    def validation_loss(self, batch: list[Example]) -> Tensor:
        """The sum over a batch of validation examples."""


class NextToken:
    """A language model's usual loss."""

    def __init__(self, model: PreTrainedModel, *, bfloat16: bool = False) -> None:
        self._model, self._bfloat16 = model, bfloat16

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        return self._losses(batch).mean()

    def validation_loss(self, batch: list[Example]) -> Tensor:
        return self._losses(batch).sum()

    def _losses(self, batch: list[Example]) -> Tensor:
        tokens, labels = as_tensors(batch, self._model.device)
        logits = self._logits(tokens, labels)
        return functional.cross_entropy(logits, labels[labels != IGNORED], reduction="none")

    def _logits(self, tokens: Tensor, labels: Tensor) -> Tensor:
        model = self._model
        with torch.autocast(model.device.type, torch.bfloat16, enabled=self._bfloat16):
            return model.lm_head(_states(model, tokens, labels)).float()


def ndcg_error(logits: Tensor, labels: Tensor) -> Tensor:
    """The sum of 1 - NDCG. Over items, the likelihood is best long before the list's top is."""
    own = logits.gather(1, labels[:, None])
    gains = 1 / torch.log2(1 + (logits >= own).sum(1))
    return (1 - gains.where(own[:, 0].isfinite(), torch.nan)).sum()


def _states(model: PreTrainedModel, tokens: Tensor, labels: Tensor) -> Tensor:
    # Attention is causal and the padding is on the right, so no attention mask is needed.
    return model.model(tokens, use_cache=False).last_hidden_state[labels != IGNORED]
