"""What search needs of a language model: a tree of tokens that can be grown and pruned."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge_rec.core.errors import UserError
from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.options import EngineName

Logits = NDArray[np.float32]
Scores = NDArray[np.float64]

START = -1
"""The parent of a sequence's first token."""
BATCH = 512
"""The most tokens that go through the model at once."""


@dataclass(frozen=True)
class Capacity:
    tokens: int
    branches: int


class Engine(ABC):
    """Nodes are numbered in the order they are added, from 0 whenever the tree is empty."""

    name: EngineName

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._positions: list[int] = []

    @property
    def next_node(self) -> int:
        return len(self._positions)

    def extend(self, tokens: list[int], parents: list[int], counts: Ints, wanted: Ints) -> Scores:
        """Add tokens, and return the log-probabilities of the continuations asked for.

        Token i becomes node `next_node + i`, after `parents[i]`: an earlier node, possibly of
        this call, or START. `wanted` lists `counts[0]` continuations of the first token, then
        `counts[1]` of the second, and so on. Each is normalised over the whole vocabulary.
        """
        asking = counts > 0
        rows = np.arange(np.count_nonzero(asking)).repeat(counts[asking])
        scores = np.empty(len(wanted))
        first_row = first = 0
        for logits in self._grow(tokens, parents, asking):
            last = int(rows.searchsorted(first_row + len(logits)))
            if last > first:
                local = rows[first:last] - first_row
                scores[first:last] = logits[local, wanted[first:last]]
                scores[first:last] -= _log_sum_exp(logits)[local]
            first_row, first = first_row + len(logits), last
        if not np.isfinite(scores).all():
            raise UserError(
                "The model's scores are not finite: its weights are damaged, or its activations "
                "overflow at this precision. Convert it again, or try --quant f32."
            )
        return scores

    def follow(self, tokens: list[int], after: int, wanted: Ints) -> Scores:
        """Add a run of tokens after a node, and score the `wanted` continuations of its last."""
        counts = np.zeros(len(tokens), np.int64)
        counts[-1] = len(wanted)
        return self.extend(tokens, self.chain(len(tokens), after), counts, wanted)

    def likeliest(self, tokens: list[int]) -> int:
        """Add a run of tokens after the newest node, and return the likeliest token to follow."""
        asking = np.arange(len(tokens)) == len(tokens) - 1
        *_, logits = self._grow(tokens, self.chain(len(tokens), self.next_node - 1), asking)
        return int(logits[0].argmax())

    def chain(self, count: int, after: int) -> list[int]:
        """The parents that make the next `count` tokens one run, following the node `after`."""
        return [after, *range(self.next_node, self.next_node + count - 1)]

    def keep(self, nodes: Sequence[int]) -> None:
        """Release every node but these and their ancestors."""
        self._keep(nodes)
        if not nodes:
            self._positions.clear()

    def _grow(
        self, tokens: list[int], parents: list[int], asking: NDArray[np.bool_]
    ) -> Iterator[Logits]:
        first, positions = self.next_node, self._positions
        for parent in parents:
            positions.append(0 if parent == START else positions[parent] + 1)
        for start in range(0, len(tokens), BATCH):
            part = slice(start, start + BATCH)
            yield from self._forward(first + start, tokens[part], parents[part], asking[part])

    @abstractmethod
    def _forward(
        self, first: int, tokens: list[int], parents: list[int], asking: NDArray[np.bool_]
    ) -> Iterator[Logits]:
        """Run the nodes from `first` on. Yields the asking tokens' logits, in blocks of rows."""

    @abstractmethod
    def _keep(self, nodes: Sequence[int]) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Free the model and its cache."""


def _log_sum_exp(logits: Logits) -> Scores:
    """Of each row. `logits` is overwritten: a copy would be megabytes with a real vocabulary."""
    peak = logits.max(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        logits -= peak
    return np.log(np.exp(logits, out=logits).sum(axis=1), dtype=np.float64) + peak[:, 0]
