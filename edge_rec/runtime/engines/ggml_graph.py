"""A Llama-family forward pass as a ggml graph, in which a linear layer is one matmul or two.

ggml lists a tensor's sizes innermost first. The comments list them as torch would.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_rec.core.families import query_divisor
from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.bindings.ggml import F32, I32, Pointer, array_at, ggml, new_context
from edge_rec.runtime.engines.ggml_cells import CellTable, Placement
from edge_rec.runtime.engines.ggml_layout import Layout
from edge_rec.runtime.engines.ggml_memory import GgmlWeights, KvCache

_ROPE_PAIRS, _ROPE_HALVES = 0, 2
_MASKS = {False: "mask", True: "window_mask"}
_DTYPES = {F32: np.float32, I32: np.int32}


class GraphShape(NamedTuple):
    tokens: int
    cells: int
    """How many of a stream's first cells are attended over."""
    outputs: int
    streams: range
    """The cache's streams that the tokens are in."""
    longest: int
    """For attention, every stream's tokens are padded to this number."""


class Graph:
    """A graph is built once for a shape. To run it: `fill`, compute, and read the outputs."""

    nodes_per_block = 90
    logits: NDArray[np.float32]
    probabilities: NDArray[np.float32] | None
    """A head that has only some rows gives no probabilities."""
    _inputs: dict[str, NDArray[Any]]

    def __init__(
        self, layout: Layout, weights: GgmlWeights, cache: KvCache, shape: GraphShape
    ) -> None:
        self._g = g = ggml()
        self._layout, self._cache, self._shape = layout, cache, shape
        self._weights, self._stacked = weights.tensors, weights.stacked
        nodes = self.nodes_per_block * (layout.blocks + 1)
        self._c = c = new_context(nodes, g.graph_overhead_custom(nodes, False))
        self.graph = g.new_graph_custom(c, nodes, False)
        self._declared: dict[str, tuple[Pointer, type, int, int]] = {}
        self._products: dict[str, Pointer] = {}
        """The product of each stack of factors with its input."""

        tokens = self._input("tokens", shape.tokens)
        self._positions = self._input("positions", shape.tokens)
        self._cells = self._input("cells", shape.tokens)
        slots = len(shape.streams) * shape.longest
        self._masks = {
            slides: self._input(_MASKS[slides], shape.cells, slots, F32)
            for slides in {*map(layout.slides, range(layout.blocks))}
        }
        self._elements = self._input("elements", layout.kv_width * shape.tokens)
        if len(shape.streams) > 1:
            self._token_of_slot = self._input("token_of_slot", slots)
            self._slot_of_token = self._input("slot_of_token", shape.tokens)
        outputs = self._input("outputs", shape.outputs)

        x = g.get_rows(c, self._weights["token_embd.weight"], tokens)
        if widening := self._weights.get("token_embd.left"):
            x = g.mul_mat(c, widening, x)
        if layout.family.is_gemma:
            x = g.scale(c, x, layout.width**0.5)
        for index in range(layout.blocks):
            block = f"blk.{index}"
            attended = self._attention(self._norm(x, f"{block}.attn_norm"), index)
            if index == layout.blocks - 1:
                # The other tokens have given their keys and values, which is all they are for.
                x, attended = g.get_rows(c, x, outputs), g.get_rows(c, attended, outputs)
            attended = self._linear(attended, f"{block}.attn_output")
            x = self._added(x, attended, f"{block}.post_attention_norm")
            fed = self._feed_forward(self._norm(x, f"{block}.ffn_norm"), block)
            x = self._added(x, fed, f"{block}.post_ffw_norm")
        logits = self._linear(self._norm(x, "output_norm"), "output")
        self._outputs = [logits] if weights.is_head_cut else [logits, g.soft_max(c, logits)]
        for output in self._outputs:
            g.set_output(output)
            g.build_forward_expand(self.graph, output)

    def bind(self) -> None:
        """Point the inputs and outputs at the memory that the graph has been given."""
        data = self._g.get_data
        self._inputs = {
            name: array_at(data(tensor), dtype, rows, columns)
            for name, (tensor, dtype, rows, columns) in self._declared.items()
        }
        shape = self._shape.outputs, self._g.nrows(self._weights["output.weight"])
        self.logits, *more = (array_at(data(each), np.float32, *shape) for each in self._outputs)
        self.probabilities = more[0] if more else None

    def fill(
        self, tokens: Ints, positions: Ints, placed: Placement, table: CellTable, outputs: Ints
    ) -> None:
        """Each token goes to its cell of the cache, and attends to those that `table` marks."""
        inputs, (streams, cells), span = self._inputs, placed, self._shape.cells
        inputs["tokens"][:], inputs["positions"][:] = tokens, positions
        starts = streams * self._cache.cells
        inputs["cells"][:], inputs["outputs"][:] = starts + cells, outputs
        elements = inputs["elements"].reshape(len(cells), -1)
        firsts = (starts * self._layout.kv_width + cells).astype(np.int32)
        np.add(firsts[:, None], self._cache.row_starts, out=elements)
        if len(self._shape.streams) > 1:
            order = self._fill_slots(placed)
            streams, cells, positions = streams[order], cells[order], positions[order]
        for slides in self._masks:
            mask, seen = inputs[_MASKS[slides]], table.sees[streams, cells, :span]
            if slides:
                seen &= table.positions[streams, :span] > positions[:, None] - self._layout.window
            mask[:] = -np.inf
            np.copyto(mask, 0, where=seen)

    def _fill_slots(self, placed: Placement) -> Ints:
        """Lay the tokens out as (streams, longest), and return the token of each such slot."""
        shape, inputs = self._shape, self._inputs
        # The rows that pad the pass repeat a token's cell, and so share its slot.
        keys = placed.streams * self._cache.cells + placed.cells
        _, tokens, of_token = np.unique(keys, return_index=True, return_inverse=True)
        streams = placed.streams[tokens] - shape.streams.start
        slots = streams * shape.longest + np.arange(len(tokens)) - streams.searchsorted(streams)
        order = np.zeros(len(shape.streams) * shape.longest, np.int64)
        order[slots] = tokens
        inputs["token_of_slot"][:], inputs["slot_of_token"][:] = order, slots[of_token]
        return order

    def free(self) -> None:
        self._g.free(self._c)

    def _input(self, name: str, columns: int, rows: int = 1, kind: int = I32) -> Pointer:
        tensor = self._g.new_tensor_2d(self._c, kind, columns, rows)
        self._g.set_input(tensor)
        self._declared[name] = (tensor, _DTYPES[kind], rows, columns)
        return tensor

    def _norm(self, x: Pointer, name: str) -> Pointer:
        g, c = self._g, self._c
        normed = g.rms_norm(c, x, self._layout.norm_epsilon)
        return g.mul(c, normed, self._weights[f"{name}.weight"])

    def _added(self, x: Pointer, change: Pointer, norm: str) -> Pointer:
        """Return the residual stream with a sublayer's output, which Gemma normalises first."""
        change = self._norm(change, norm) if self._layout.family.is_gemma else change
        return self._g.add(self._c, x, change)

    def _linear(self, x: Pointer, name: str) -> Pointer:
        g, c, weights = self._g, self._c, self._weights
        last = weights.get(f"{name}.left") or weights[f"{name}.weight"]
        y = g.mul_mat(c, last, self._narrowed(x, f"{name}.right"))
        return g.add(c, y, bias) if (bias := weights.get(f"{name}.bias")) else y

    def _narrowed(self, x: Pointer, name: str) -> Pointer:
        """Return the right factor's product with `x`, or `x` itself if the layer is dense."""
        g, c = self._g, self._c
        if name not in self._stacked:
            return g.mul_mat(c, right, x) if (right := self._weights.get(name)) else x
        stack, first, rows = self._stacked[name]
        if stack not in self._products:
            self._products[stack] = g.mul_mat(c, self._weights[stack], x)
        both = self._products[stack]
        # Copied, because the repacked kernels take their input's rows to lie end to end.
        stride = g.row_size(F32, g.nrows(self._weights[stack]))
        return g.cont(c, g.view_2d(c, both, rows, g.nrows(both), stride, g.row_size(F32, first)))

    def _feed_forward(self, x: Pointer, block: str) -> Pointer:
        gate, up = self._linear(x, f"{block}.ffn_gate"), self._linear(x, f"{block}.ffn_up")
        gated = self._g.geglu_split if self._layout.family.is_gemma else self._g.swiglu_split
        return self._linear(gated(self._c, gate, up), f"{block}.ffn_down")

    def _rotated_heads(self, x: Pointer, index: int, part: str, heads: int) -> Pointer:
        """Return queries or keys, as (tokens, heads, head_size)."""
        g, c, layout, name = self._g, self._c, self._layout, f"blk.{index}.attn_{part}"
        y = g.reshape_3d(c, self._linear(x, name), layout.head_size, heads, self._shape.tokens)
        if layout.family.normalises_heads:
            y = self._norm(y, f"{name}_norm")
        if not layout.family.rotates(index):
            return y
        divisors = self._weights.get("rope_freqs.weight")
        mode = _ROPE_PAIRS if layout.family.rotates_pairs else _ROPE_HALVES
        without_yarn = (0.0, 1.0, 32.0, 1.0)
        frequencies = (layout.rope_base, layout.rope_scale, *without_yarn)
        if layout.slides(index):
            frequencies = (layout.sliding_rope_base, 1.0, *without_yarn)
        return g.rope_ext(c, y, self._positions, divisors, layout.head_size, mode, 0, *frequencies)

    def _cached_keys(self, new: Pointer, cache: Pointer) -> Pointer:
        """Store this batch's keys, and view them all as (streams, kv_heads, cells, head_size)."""
        g, c, layout, unit = self._g, self._c, self._layout, self._cache.element_bytes
        rows = g.reshape_2d(c, new, layout.kv_width, self._shape.tokens)
        sizes = layout.head_size, self._shape.cells
        strides = unit * layout.kv_width, unit * layout.head_size
        return self._of_streams(g.set_rows(c, cache, rows, self._cells), sizes, strides)

    def _cached_values(self, new: Pointer, cache: Pointer) -> Pointer:
        """Store this batch's values, and view them all as (streams, kv_heads, head_size, cells)."""
        g, c, layout = self._g, self._c, self._layout
        singly = g.reshape_2d(c, new, 1, layout.kv_width * self._shape.tokens)
        flat = g.reshape_2d(c, cache, 1, g.nelements(cache))
        sizes = self._shape.cells, layout.head_size
        row = self._cache.element_bytes * self._cache.cells
        stored = g.set_rows(c, flat, singly, self._elements)
        return self._of_streams(stored, sizes, (row, row * layout.head_size))

    def _of_streams(
        self, cache: Pointer, sizes: tuple[int, int], strides: tuple[int, int]
    ) -> Pointer:
        """View a matrix for each key head of each of this pass's streams."""
        layout, streams = self._layout, self._shape.streams
        each = self._cache.element_bytes * self._cache.cells * layout.kv_width
        outer = layout.kv_heads, len(streams)
        return self._g.view_4d(self._c, cache, *sizes, *outer, *strides, each, each * streams.start)

    def _attention(self, x: Pointer, index: int) -> Pointer:
        g, c, layout, cache = self._g, self._c, self._layout, self._cache
        q = self._rotated_heads(x, index, "q", layout.heads)
        k = self._rotated_heads(x, index, "k", layout.kv_heads)
        v = self._linear(x, f"blk.{index}.attn_v")
        keys = self._cached_keys(k, cache.keys[index])
        values = self._cached_values(v, cache.values[index])
        mask = self._masks[layout.slides(index)]
        if len(self._shape.streams) == 1:
            return self._mixed(q, keys, values, mask)
        q = g.reshape_2d(c, q, layout.heads * layout.head_size, self._shape.tokens)
        mixed = self._mixed(g.get_rows(c, q, self._token_of_slot), keys, values, mask)
        return g.get_rows(c, mixed, self._slot_of_token)

    def _mixed(self, queries: Pointer, keys: Pointer, values: Pointer, mask: Pointer) -> Pointer:
        """Return each slot's attended values. A stream's queries of a key head are one matrix."""
        g, c, layout, shape = self._g, self._c, self._layout, self._shape
        size, heads, streams = layout.head_size, layout.heads, len(shape.streams)
        by_head = shape.longest, heads, streams
        by_key_head = shape.longest * heads // layout.kv_heads, layout.kv_heads, streams
        scale = query_divisor(layout.family, layout.blocks, layout.width, heads, size) ** -0.5

        def swapped(x: Pointer) -> Pointer:
            return g.cont(c, g.permute(c, x, 0, 2, 1, 3))

        queries = swapped(g.reshape_4d(c, queries, size, heads, shape.longest, streams))
        scores = g.mul_mat(c, keys, g.reshape_4d(c, queries, size, *by_key_head))
        mask = g.reshape_4d(c, mask, shape.cells, shape.longest, 1, streams)
        shares = g.soft_max_ext(c, g.reshape_4d(c, scores, shape.cells, *by_head), mask, scale, 0)
        mixed = g.mul_mat(c, values, g.reshape_4d(c, shares, shape.cells, *by_key_head))
        mixed = swapped(g.reshape_4d(c, mixed, size, *by_head))
        return g.reshape_2d(c, mixed, heads * size, shape.longest * streams)
