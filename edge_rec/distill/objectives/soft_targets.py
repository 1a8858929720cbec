"""The cross-entropy against a teacher's targets, with a softmax over the whole vocabulary."""

from numpy.random import Generator
from torch import Tensor
from transformers import PreTrainedModel

from edge_rec.distill.answers import BatchScorer
from edge_rec.distill.examples import Example
from edge_rec.distill.objectives.next_token import NextToken
from edge_rec.distill.teachers.teacher import Teacher


class SoftTargets(NextToken):
    def __init__(
        self,
        model: PreTrainedModel,
        teacher: Teacher,
        scorer: BatchScorer | None = None,
        *,
        bfloat16: bool = False,
    ) -> None:
        super().__init__(model, scorer, bfloat16=bfloat16)
        self._teacher = teacher

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        targets = self._teacher.targets(batch)
        logits = self.logits(batch, targets.counted)
        return -(logits.log_softmax(1)[:, targets.tokens] * targets.probabilities).sum(1).mean()
