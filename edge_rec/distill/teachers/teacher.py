"""The interface between teachers and objectives."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from edge_rec.distill.examples import Example


class Targets(NamedTuple):
    """A distribution over S tokens at each of R positions of a batch."""

    counted: Tensor
    """(examples, length): true at the R positions, laid out as `as_tensors` lays out the batch."""
    tokens: Tensor
    """(S,): the token ids, rising."""
    probabilities: Tensor
    """(R, S): each row sums to its position's weight in the loss."""
    scored: Callable[[Tensor], Tensor] = lambda logits: logits
    """Turns a student's (R, S) logits into those whose softmax should match the targets."""
    states: Tensor | None = None
    """(R, width): the last hidden states, if the teacher is a language model."""


class Teacher(Protocol):
    def targets(self, batch: list[Example]) -> Targets:
        """Return what a student should predict for the batch."""
