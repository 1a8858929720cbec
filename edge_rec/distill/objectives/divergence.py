"""The KL divergence from a teacher, and early in training the error of the last hidden states.

A state also tells of unlikely tokens, so it teaches more in a step. But a small model that
matches states to the end spends its capacity on what no list depends on.
"""

from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from edge_rec.distill.examples import Example, as_tensors
from edge_rec.distill.student import FunctionalModel
from edge_rec.distill.teachers.teacher import Teacher

_LOGITS_AT_ONCE = 2**16
_STATES_UNTIL = 0.4


class KlDivergence(torch.autograd.Function):
    """Computes KL(teacher ‖ student), whose gradient is the probabilities' difference.

    The logits are most of a step, so they are taken in parts that stay in the CPU's cache.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, taught: Tensor) -> Tensor:
        total, gradient = torch.zeros((), device=logits.device), torch.empty_like(logits)
        rows = max(1, _LOGITS_AT_ONCE // logits.shape[1])
        parts = logits.split(rows), taught.split(rows), gradient.split(rows)
        for given, wanted, out in zip(*parts, strict=True):
            own = given.log_softmax(1, dtype=torch.float32)
            total += wanted.ravel() @ wanted.clamp(min=1e-30).log_().sub_(own).ravel()
            out.copy_(own.exp_().sub_(wanted))
        context.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None]:
        return context.saved_tensors[0] * scale, None


class Divergence:
    def __init__(self, student: FunctionalModel, teacher: Teacher, state_weight: float) -> None:
        self._student, self._teacher, self._state_weight = student, teacher, state_weight

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        total, found, wanted = self._losses(batch)
        loss, weight = total / len(found), self._state_weight * max(0, 1 - done / _STATES_UNTIL)
        if not weight or wanted is None:
            return loss
        return loss + weight * functional.mse_loss(found, wanted) / wanted.square().mean()

    def validation_loss(self, batch: list[Example]) -> Tensor:
        return self._losses(batch)[0]

    def _losses(self, batch: list[Example]) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the summed divergence, and the last states of the student and of the teacher."""
        targets = self._teacher.targets(batch)
        found, logits = self._student(as_tensors(batch)[0], targets.counted)
        total = KlDivergence.apply(targets.scored(logits), targets.probabilities)
        return total, found, targets.states
