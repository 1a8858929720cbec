"""A language model's usual loss: the cross-entropy of the log's next token."""

from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from edge_rec.distill.answers import BatchScorer
from edge_rec.distill.examples import IGNORED, Example, as_tensors
from edge_rec.distill.forward import logits_at


class NextToken:
    def __init__(
        self, model: PreTrainedModel, scorer: BatchScorer | None = None, *, bfloat16: bool = False
    ) -> None:
        self._model, self._scorer, self._bfloat16 = model, scorer, bfloat16

    def logits(self, batch: list[Example], counted: Tensor) -> Tensor:
        tokens, _ = as_tensors(batch, self._model.device)
        logits = logits_at(self._model, tokens, counted, bfloat16=self._bfloat16)
        return self._scorer.for_batch(batch, counted)(logits) if self._scorer else logits

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        return self._losses(batch).mean()

    def validation_loss(self, batch: list[Example]) -> Tensor:
        return self._losses(batch).sum()

    def _losses(self, batch: list[Example]) -> Tensor:
        _, labels = as_tensors(batch, self._model.device)
        logits = self.logits(batch, labels != IGNORED)
        return functional.cross_entropy(logits, labels[labels != IGNORED], reduction="none")
