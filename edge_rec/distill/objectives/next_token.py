"""A language model's usual loss: the cross-entropy of the log's next token."""

from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from edge_rec.distill.examples import IGNORED, Example, as_tensors
from edge_rec.distill.forward import logits_at
from edge_rec.scoring.torch_twin import RepeatTerm


class NextToken:
    def __init__(
        self, model: PreTrainedModel, term: RepeatTerm | None = None, *, bfloat16: bool = False
    ) -> None:
        self._model, self._term, self._bfloat16 = model, term, bfloat16

    def logits(self, batch: list[Example], counted: Tensor) -> Tensor:
        tokens, _ = as_tensors(batch, self._model.device)
        logits = logits_at(self._model, tokens, counted, bfloat16=self._bfloat16)
        return self._term.adder(batch, counted)(logits) if self._term else logits

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        return self._losses(batch).mean()

    def validation_loss(self, batch: list[Example]) -> Tensor:
        return self._losses(batch).sum()

    def _losses(self, batch: list[Example]) -> Tensor:
        _, labels = as_tensors(batch, self._model.device)
        logits = self.logits(batch, labels != IGNORED)
        return functional.cross_entropy(logits, labels[labels != IGNORED], reduction="none")
