"""The `ggml` engine: our own graph on llama-cpp-python's ggml, for factored and dense files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.bindings.ggml import Pointer, first_error, ggml, new_thread_pool
from edge_rec.runtime.engines.base import Capacity, Engine, Outputs
from edge_rec.runtime.engines.ggml_cells import CellTable, Placement, round_up
from edge_rec.runtime.engines.ggml_graph import Graph, GraphShape
from edge_rec.runtime.engines.ggml_layout import read_layout
from edge_rec.runtime.engines.ggml_memory import GgmlWeights, KvCache
from edge_rec.runtime.files.gguf_file import GgufFile

_CACHED_BLOCKS = 600
"""The graphs of this many blocks are kept, at about 20 kB each."""
_REPACKED_ROWS = 16
_ROW_STEP = 4
"""The repacked kernels take this many tokens at once, and any left over one by one."""


def _padded(rows: int) -> Ints:
    """Return 0 to `rows`, with the last repeated up to a size that suits the kernels."""
    size = rows if rows == 1 else -(-rows // _ROW_STEP) * _ROW_STEP
    return np.minimum(np.arange(size), rows - 1)


def _in_whole_groups(tokens: Ints) -> Ints:
    """Return the tokens with the last repeated, so that their rows of the head can be repacked."""
    return np.pad(tokens, (0, -len(tokens) % _REPACKED_ROWS), "edge")


class GgmlEngine(Engine):
    name = "ggml"

    def __init__(
        self,
        file: GgufFile,
        capacity: Capacity,
        threads: int,
        cache_type: int,
        among: Ints | None,
    ) -> None:
        super().__init__(capacity, among)
        self._g = g = ggml()
        self._layout = read_layout(file)
        self._graphs: dict[GraphShape, Graph] = {}
        self._cache_type, self._of_cache = cache_type, ExitStack()
        self._head_tokens = None if among is None else _in_whole_groups(among)
        with ExitStack() as owned:
            self._backend = self._start_backend(threads, owned)
            self.weights = GgmlWeights(file, self._backend, owned, self._head_tokens)
            owned.callback(self._of_cache.close)
            self._new_cache(self.cells)
            self._allocator = g.gallocr_new(g.backend_cpu_buffer_type())
            owned.callback(g.gallocr_free, self._allocator)
            owned.callback(self._forget_graphs)
            self._owned = owned.pop_all()

    def _new_cache(self, cells: int) -> None:
        self._forget_graphs()
        self._of_cache.close()
        streams = self.capacity.users
        cells = round_up(-(-cells // streams))
        self._cache = KvCache(self._layout, streams, cells, self._cache_type, self._of_cache)
        self._table = CellTable(streams, cells)

    def _start_backend(self, threads: int, owned: ExitStack) -> Pointer:
        g = self._g
        pool = new_thread_pool(threads, owned)
        backend = g.backend_cpu_init()
        owned.callback(g.backend_free, backend)
        g.backend_cpu_set_n_threads(backend, threads)
        g.backend_cpu_set_threadpool(backend, pool)
        return backend

    def _forward(
        self, first: int, tokens: list[int], parents: list[int], asking: NDArray[np.bool_]
    ) -> Iterator[Outputs]:
        rows, positions = _padded(len(tokens)), self._positions[first : first + len(tokens)]
        streams, cells = self._table.place(parents, positions)
        asked = asking.nonzero()[0]
        outputs = asked[_padded(len(asked))] if len(asked) else rows[:1]
        active = range(streams.min(), streams.max() + 1)
        longest = len(_padded(int(np.bincount(streams).max())))
        shape = GraphShape(len(rows), self._table.span(active), len(outputs), active, longest)
        graph, given = self._graph(shape), np.array([tokens, positions, streams, cells])[:, rows]
        graph.fill(given[0], given[1], Placement(given[2], given[3]), self._table, outputs)
        if status := self._g.backend_graph_compute(self._backend, graph.graph):
            raise RuntimeError(f"ggml failed with {status}: {first_error()}")
        yield Outputs(graph.logits[: len(asked)], graph.probabilities, self._head_tokens)

    def keep(self, nodes: Sequence[int]) -> None:
        self._table.keep(nodes)

    def rewind(self, count: int) -> None:
        super().rewind(count)
        self._table.rewind(count)
        self._cache.share(count)

    def _graph(self, shape: GraphShape) -> Graph:
        """Return the graph for a shape. All graphs share one buffer, since one runs at a time."""
        g, graphs = self._g, self._graphs
        graph = graphs.pop(shape, None)
        if graph is None:
            graph = self._new_graph(shape)
            size = g.gallocr_get_buffer_size(self._allocator, 0)
            if not g.gallocr_alloc_graph(self._allocator, graph.graph):
                raise MemoryError
            if g.gallocr_get_buffer_size(self._allocator, 0) != size:
                self._forget_graphs()  # The buffer has moved, and they point into the old one.
            graph.bind()
            if graphs and len(graphs) * self._layout.blocks >= _CACHED_BLOCKS:
                graphs.pop(next(iter(graphs))).free()
        graphs[shape] = graph  # Last in the dict is the most recently used.
        return graph

    def _new_graph(self, shape: GraphShape) -> Graph:
        return Graph(self._layout, self.weights, self._cache, shape)

    def _forget_graphs(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].free()

    def use_threads(self, count: int) -> None:
        self._g.backend_cpu_set_n_threads(self._backend, count)

    def close(self) -> None:
        self._owned.close()
