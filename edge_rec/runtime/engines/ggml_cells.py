"""Which cell of the `ggml` engine's KV cache each token has, and which cells it attends to.

Each user of a batch has a stream of cells, which is filled as if that user were alone. So a pass
computes the same sums for a user in a batch as for a single request.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.engines.base import START, CacheFull

_CELL_STEP = 32
"""Attention spans a multiple of this, which suits the SIMD kernels and lets graphs be reused."""


def round_up(cells: int) -> int:
    return -(-cells // _CELL_STEP) * _CELL_STEP


class Placement(NamedTuple):
    """Where the tokens of one pass go."""

    streams: Ints
    cells: Ints
    """Each token's cell within its stream."""


class CellTable:
    def __init__(self, streams: int, cells: int) -> None:
        self._used = np.zeros((streams, cells), bool)
        self.positions = np.zeros((streams, cells), np.int64)
        self.sees: NDArray[np.bool_] = np.zeros((streams, 0, 0), bool)
        """Row c of a stream marks cell c and its ancestors' cells. It grows with `_end`."""
        self._end = 0
        """No cell from here on has been used since the last rewind."""
        self._stream_of, self._cell_of = list[int](), list[int]()
        self._shared = self._next_stream = 0
        """The first `_shared` nodes are in every stream. Their children take streams in turn."""

    def place(self, parents: list[int], positions: list[int]) -> Placement:
        """Give each new token the lowest free cell of its stream, and note what it sees."""
        stream_of, cell_of, first = self._stream_of, self._cell_of, len(self._cell_of)
        for parent in parents:
            if parent < self._shared:
                stream_of.append(self._next_stream)
                self._next_stream = (self._next_stream + 1) % len(self._used)
            else:
                stream_of.append(stream_of[parent])
        streams, cells = np.array(stream_of[first:]), np.empty(len(parents), np.int64)
        for stream in set(stream_of[first:]):
            own, free = (streams == stream).nonzero()[0], (~self._used[stream]).nonzero()[0]
            if len(free) < len(own):
                raise CacheFull("more tokens than the engine's capacity")
            cells[own] = free[: len(own)]
        self._used[streams, cells], self.positions[streams, cells] = True, positions
        self._end = max(self._end, round_up(int(cells.max()) + 1))
        if self._end > (size := self.sees.shape[1]):
            self.sees = np.pad(self.sees, [(0, 0), *2 * [(0, self._end * 5 // 4 - size)]])
        sees = self.sees[:, :, : self._end]
        for stream, cell, parent in zip(stream_of[first:], cells.tolist(), parents, strict=True):
            sees[stream, cell] = False if parent == START else sees[stream, cell_of[parent]]
            sees[stream, cell, cell] = True
            cell_of.append(cell)
        return Placement(streams, cells)

    def span(self, streams: range) -> int:
        """Return how many of those streams' first cells attention must cover."""
        used = self._used[streams.start : streams.stop, : self._end]
        return round_up(int(used.nonzero()[1].max()) + 1)

    def keep(self, nodes: Sequence[int]) -> None:
        """Free every cell but those of these nodes, their ancestors and the shared ones."""
        end, kept = self._end, dict[int, list[int]]()
        for node in nodes:
            kept.setdefault(self._stream_of[node], []).append(self._cell_of[node])
        self._used[:, self._shared : end] = False
        for stream, cells in kept.items():
            self._used[stream, :end] |= self.sees[stream, cells, :end].any(axis=0)

    def rewind(self, count: int) -> None:
        """Keep only the first `count` nodes, which are a run in the first stream, and share it."""
        end = self._end
        self.sees[:, count:end, :end] = False
        self.sees[1:, :count, :end] = self.sees[0, :count, :end]
        self.positions[1:, :count] = self.positions[0, :count]
        self._used[:, :count], self._used[:, count:end] = True, False
        del self._stream_of[count:], self._cell_of[count:]
        self._end, self._shared, self._next_stream = round_up(count), count, 0
