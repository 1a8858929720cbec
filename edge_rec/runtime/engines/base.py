"""What search needs of a language model: a tree of tokens that can be grown and pruned."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_rec.core.errors import ModelError
from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.options import EngineName

Logits = NDArray[np.float32]
Scores = NDArray[np.floating]

START = -1
"""The parent of a sequence's first token."""
PREVIOUS = -2
"""As a parent, this means the token before, in the same call."""
BATCH = 512
"""The most tokens that go through the model at once."""
_GROWTH_STEP = 256
"""llama.cpp rounds its cache up to a multiple of this."""
_SMALLEST_PROBABILITY = 1e-30
"""Below this, float32 starts to lose digits."""


@dataclass(frozen=True)
class Capacity:
    tokens: int
    branches: int
    first_tokens: int | None = None
    """If set, the cache starts at this size, and `Engine.grow` enlarges it up to `tokens`."""
    users: int = 1
    """How many prompts it holds at once. Each may be limited to its equal share of the cache."""


class CacheFull(RuntimeError):
    """The cache has no room for more tokens. The engine must grow, or be closed."""


class Outputs(NamedTuple):
    """What the model says after some tokens, each as (tokens, vocabulary)."""

    logits: Logits
    probabilities: Logits | None = None
    tokens: Ints | None = None
    """If set, the columns are only these tokens, in rising order."""

    def logits_of(self, rows: Ints, tokens: Ints) -> Scores:
        columns = tokens if self.tokens is None else self.tokens.searchsorted(tokens)
        return self.logits[rows, columns]

    def log_probabilities(self, rows: Ints, tokens: Ints) -> Scores:
        if self.probabilities is not None:
            chosen = self.probabilities[rows, tokens]
            if chosen.min() > _SMALLEST_PROBABILITY:
                return np.log(chosen, dtype=np.float64)
        return self.logits[rows, tokens] - _log_sum_exp(self.logits)[rows]

    def of_all_rows(self, tokens: Ints) -> Scores:
        """Return the (rows, tokens) log-probabilities, at the logits' own precision."""
        chosen, rows = self.logits.take(tokens, axis=1), np.arange(len(self.logits))
        if len(rows):
            likeliest = chosen.argmax(1)
            offsets = chosen[rows, likeliest] - self.log_probabilities(rows, tokens[likeliest])
            chosen -= offsets.astype(np.float32)[:, None]
        return chosen


class Engine(ABC):
    """A language model whose KV cache is a tree of tokens. Nodes are numbered in order, from 0."""

    name: EngineName

    def __init__(self, capacity: Capacity, among: Ints | None = None) -> None:
        """With `among`, only those rising tokens are asked for, and their scores are bare logits.

        Catalogue scoring needs no more, which spares most of the head and all of the softmax.
        """
        self.capacity, self._among = capacity, among
        self.cells = min(capacity.first_tokens or capacity.tokens, capacity.tokens)
        """How many tokens the cache holds now."""
        self._positions: list[int] = []
        self.work = Counter[str]()
        """The `tokens`, `passes` and `logits` that it has computed, for estimates of latency."""

    def grow(self, tokens: int) -> None:
        """Make room for `tokens`, within the capacity. A larger cache starts without nodes."""
        if self.cells >= min(tokens, self.capacity.tokens):
            return
        self.cells = 0  # If there is no memory for the new cache, the next request tries again.
        self._positions.clear()
        cells = min(-(-tokens // _GROWTH_STEP) * _GROWTH_STEP, self.capacity.tokens)
        self._new_cache(cells)
        self.cells = cells

    @property
    def next_node(self) -> int:
        return len(self._positions)

    def extend(self, tokens: list[int], parents: list[int], counts: Ints, wanted: Ints) -> Scores:
        """Add tokens, and return the log-probabilities of the continuations asked for.

        Token i becomes node `next_node + i`, after `parents[i]`: an earlier node, possibly of
        this call, START or PREVIOUS. `wanted` lists `counts[0]` continuations of the first token,
        then `counts[1]` of the second, and so on. Each is normalised over the whole vocabulary.
        """
        asking = counts > 0
        rows = np.arange(np.count_nonzero(asking)).repeat(counts[asking])
        scores = np.empty(len(wanted))
        first_row = first = 0
        for outputs in self._add(tokens, parents, asking):
            end_row = first_row + len(outputs.logits)
            if (last := int(rows.searchsorted(end_row))) > first:
                local = rows[first:last] - first_row
                read = outputs.log_probabilities if self._among is None else outputs.logits_of
                scores[first:last] = read(local, wanted[first:last])
            first_row, first = end_row, last
        return _finite(scores)

    def all_scores(
        self, tokens: list[int], parents: list[int], asked: Ints, wanted: Ints
    ) -> Scores:
        """Extend the tree, and return the (asked, wanted) scores of the same continuations."""
        asking = np.zeros(len(tokens), bool)
        asking[asked] = True
        blocks = [outputs.of_all_rows(wanted) for outputs in self._add(tokens, parents, asking)]
        return _finite(blocks[0] if len(blocks) == 1 else np.concatenate(blocks))

    def follow(self, tokens: list[int], after: int, wanted: Ints) -> Scores:
        """Add a run of tokens after a node, and score the `wanted` continuations of its last."""
        counts = np.zeros(len(tokens), np.int64)
        counts[-1] = len(wanted)
        return self.extend(tokens, chain(len(tokens), after), counts, wanted)

    def likeliest(self, tokens: list[int], parents: list[int]) -> list[int]:
        """Extend the tree, and return the likeliest token after each of the new ones."""
        blocks = self._add(tokens, parents, np.ones(len(tokens), bool))
        return [token for outputs in blocks for token in outputs.logits.argmax(1).tolist()]

    def rewind(self, count: int) -> None:
        """Release all but the first `count` nodes, which are one run, and number on from there."""
        self.keep([count - 1] if count else [])
        del self._positions[count:]

    def _add(
        self, tokens: list[int], parents: list[int], asking: NDArray[np.bool_]
    ) -> Iterator[Outputs]:
        first, positions = self.next_node, self._positions
        parents = [node if p == PREVIOUS else p for node, p in enumerate(parents, first - 1)]
        for parent in parents:
            positions.append(0 if parent == START else positions[parent] + 1)
        for start in range(0, len(tokens), BATCH):
            part = slice(start, start + BATCH)
            self.work["tokens"] += len(tokens[part])
            self.work["passes"] += 1
            for outputs in self._forward(first + start, tokens[part], parents[part], asking[part]):
                self.work["logits"] += outputs.logits.size
                yield outputs

    @abstractmethod
    def _forward(
        self, first: int, tokens: list[int], parents: list[int], asking: NDArray[np.bool_]
    ) -> Iterator[Outputs]:
        """Run the nodes from `first` on. Yields the asking tokens' outputs, in blocks of rows."""

    @abstractmethod
    def _new_cache(self, cells: int) -> None:
        """Replace the cache by an empty one of `cells` tokens."""

    @abstractmethod
    def keep(self, nodes: Sequence[int]) -> None:
        """Release every node but these and their ancestors."""

    @abstractmethod
    def use_threads(self, count: int) -> None:
        """Use `count` threads from now on, at most as many as the engine was opened with."""

    @abstractmethod
    def close(self) -> None:
        """Free the model and its cache."""


def _finite(scores: Scores) -> Scores:
    if not np.isfinite(scores).all():
        raise ModelError(
            "The model's scores are not finite: its weights are damaged, or its activations "
            "overflow at this precision. Convert it again, or try --quant f32."
        )
    return scores


def chain(count: int, after: int) -> list[int]:
    """Return the parents that make `count` tokens one run, following the node `after`."""
    return [after] + [PREVIOUS] * (count - 1)


def _log_sum_exp(logits: Logits) -> Scores:
    """Return each row's log-sum-exp. `logits` is overwritten, since a copy would be megabytes."""
    peak = logits.max(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        logits -= peak
    return np.log(np.exp(logits, out=logits).sum(axis=1), dtype=np.float64) + peak[:, 0]
