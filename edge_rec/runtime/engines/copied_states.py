"""A tree of tokens for a recurrent or hybrid model, whose state exists only at a sequence's end.

A branch starts from a copy of its parent's state. Only a few states fit in memory, so the one that
is cheapest to compute again makes room. A parent that has none gets it back by reading again the
tokens since its nearest ancestor that has one. That costs time, and changes no score.
"""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from edge_rec.runtime.engines.base import BATCH, START, Outputs
from edge_rec.runtime.engines.llama_sequences import Sequences

SPARE_STATES = 3
"""Beside the beams, the template's opening and the prompt have a state, and one is being made."""


class _State(NamedTuple):
    sequence: int
    rereads: frozenset[tuple[int, int]]
    """The number and the length of each reread run whose cells the state holds."""


class CopiedStates:
    """`positions` is the engine's own list. A hybrid's cache has `spare_cells` for rereading."""

    def __init__(self, sequences: Sequences, positions: list[int], spare_cells: int) -> None:
        self._sequences, self._positions, self._spare_cells = sequences, positions, spare_cells
        self._tokens, self._parents = list[int](), list[int]()
        self._states: dict[int, _State] = {}
        self._queued = set[int]()
        """The nodes whose states will exist once the queue is decoded."""
        self._awaited = Counter[int]()
        """Counts the runs of the current call that are still to start from each node."""
        self._rereads = 0

    def forward(
        self, first: int, tokens: list[int], parents: list[int], asking: list[bool]
    ) -> Iterator[Outputs]:
        self._tokens[first:], self._parents[first:] = tokens, parents
        children, end = Counter(parents), first + len(tokens)
        starts = [
            node
            for node, parent in enumerate(parents, first)
            if node == first or parent != node - 1 or children[parent] > 1
        ]
        self._awaited = Counter(self._parents[start] for start in starts)
        for start, stop in pairwise([*starts, end]):
            parent = self._parents[start]
            if parent in self._queued:
                yield self._decode()
            if parent != START and parent not in self._states:
                yield self._decode()
                yield from self._reread(parent)
            self._awaited[parent] -= 1
            sequence = yield from self._branch(parent, stop - 1)
            for node in range(start, stop):
                self._queue(sequence, node, asking[node - first])
        yield self._decode()

    def _queue(self, sequence: int, node: int, asks: bool) -> None:
        self._sequences.queue(sequence, self._tokens[node], self._positions[node], asks)

    def _decode(self) -> Outputs:
        self._queued.clear()
        return self._sequences.decode()

    def _branch(self, parent: int, tip: int) -> Generator[Outputs, None, int]:
        """Return a sequence that stands at `parent`, and enter it as the state of `tip`."""
        states, source = self._states, self._states.get(parent)
        if len(states) < self._sequences.count:
            sequence = min({*range(self._sequences.count)} - {s.sequence for s in states.values()})
        else:
            if all(node in self._queued or self._awaited[node] for node in states):
                yield self._decode()
            idle = (node for node in states if node not in self._queued)
            dropped = min(idle, key=lambda node: (self._awaited[node] > 0, self._cost(node)))
            sequence = states.pop(dropped).sequence
        if not source or source.sequence != sequence:
            self._sequences.cut(sequence)
            if source:
                self._sequences.copy(source.sequence, sequence)
        states[tip] = _State(sequence, source.rereads if source else frozenset())
        self._queued.add(tip)
        return sequence

    def _cost(self, node: int) -> int:
        """Return how many tokens it would take to compute a node's state again."""
        return len(self._since_state(self._parents[node]))

    def _since_state(self, node: int) -> list[int]:
        """Return the nodes from the nearest one that has a state, or from START, to `node`."""
        path = [node]
        while path[-1] != START and path[-1] not in self._states:
            path.append(self._parents[path[-1]])
        return path[::-1]

    def _reread(self, node: int) -> Iterator[Outputs]:
        """Give a node its state again."""
        held = frozenset().union(*(state.rereads for state in self._states.values()))
        if sum(length for _, length in held) + len(self._since_state(node)) > self._spare_cells:
            self.keep([])
        base, *run = self._since_state(node)
        sequence = yield from self._branch(base, node)
        for each in run:
            if self._sequences.queued == BATCH:
                yield self._sequences.decode()
            self._queue(sequence, each, False)
        yield self._decode()
        state, self._rereads = self._states[node], self._rereads + 1
        self._states[node] = state._replace(rereads=state.rereads | {(self._rereads, len(run))})

    def keep(self, nodes: Sequence[int]) -> None:
        """Release the states of all but these nodes and their ancestors."""
        alive = set[int]()
        for node in nodes:
            while node != START and node not in alive:
                alive.add(node)
                node = self._parents[node]
        for node in self._states.keys() - alive:
            self._sequences.cut(self._states.pop(node).sequence)
        if not self._states:
            self._sequences.clear()
