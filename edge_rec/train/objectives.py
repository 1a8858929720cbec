"""What training lowers."""

from typing import Protocol

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from edge_rec.train.examples import IGNORED, Example, as_tensors

_STATES_UNTIL = 0.4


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


class Imitation:
    """Giving a teacher's distributions, and early on the hidden states that they come from.

    A state also tells of unlikely tokens, so it teaches more in a step. But a small model that
    matches states to the end spends itself on what no list depends on.
    """

    def __init__(
        self, model: PreTrainedModel, teacher: PreTrainedModel, state_weight: float
    ) -> None:
        """The weight is that of the last state's relative squared error."""
        self._model, self._teacher, self._state_weight = model, teacher, state_weight

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        losses, found, wanted = self._losses(batch)
        if not (weight := self._state_weight * max(0, 1 - done / _STATES_UNTIL)):
            return losses.mean()
        return losses.mean() + weight * (
            functional.mse_loss(found, wanted) / wanted.square().mean()
        )

    def validation_loss(self, batch: list[Example]) -> Tensor:
        return self._losses(batch)[0].sum()

    def _losses(self, batch: list[Example]) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's cross-entropy, and the last states of the model and of its teacher."""
        tokens, labels = as_tensors(batch, self._model.device)
        with torch.no_grad():
            wanted = _states(self._teacher, tokens, labels)
            taught = self._teacher.lm_head(wanted).softmax(-1)
        found = _states(self._model, tokens, labels)
        losses = functional.cross_entropy(self._model.lm_head(found), taught, reduction="none")
        return losses, found, wanted


def ndcg_error(logits: Tensor, labels: Tensor) -> Tensor:
    """The sum of 1 - NDCG. Over items, the likelihood is best long before the list's top is."""
    own = logits.gather(1, labels[:, None])
    gains = 1 / torch.log2(1 + (logits >= own).sum(1))
    return (1 - gains.where(own[:, 0].isfinite(), torch.nan)).sum()


def _states(model: PreTrainedModel, tokens: Tensor, labels: Tensor) -> Tensor:
    # Attention is causal and the padding is on the right, so no attention mask is needed.
    return model.model(tokens, use_cache=False).last_hidden_state[labels != IGNORED]
