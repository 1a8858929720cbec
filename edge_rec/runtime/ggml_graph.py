"""A Llama-family forward pass as a ggml graph, in which a linear layer is one matmul or two.

ggml lists a tensor's sizes innermost first. The comments list them as torch would.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_rec.runtime.ggml_layout import Layout
from edge_rec.runtime.ggml_memory import Cache
from edge_rec.runtime.native import F16, I32, Pointer, array_at, ggml, new_context

_NODES_PER_BLOCK = 64
_ROPE_PAIRS, _ROPE_HALVES = 0, 2


class Shape(NamedTuple):
    tokens: int
    cells: int
    """How many of the cache's first cells are attended over."""
    outputs: int


class Graph:
    """Built once for a shape. To run it, fill `inputs`, compute `graph` and read `logits`."""

    inputs: dict[str, NDArray[Any]]
    logits: NDArray[np.float32]

    def __init__(
        self, layout: Layout, weights: dict[str, Pointer], cache: Cache, shape: Shape
    ) -> None:
        self._g = g = ggml()
        self._layout, self._weights, self._cache, self._shape = layout, weights, cache, shape
        nodes = _NODES_PER_BLOCK * (layout.blocks + 1)
        self._c = c = new_context(nodes, g.graph_overhead_custom(nodes, False))
        self.graph = g.new_graph_custom(c, nodes, False)
        self._declared: dict[str, tuple[Pointer, type, int, int]] = {}

        tokens = self._input("tokens", shape.tokens)
        self._positions = self._input("positions", shape.tokens)
        self._cells = self._input("cells", shape.tokens)
        self._mask = self._input("mask", shape.cells, shape.tokens, F16)
        outputs = self._input("outputs", shape.outputs)

        x = g.get_rows(c, weights["token_embd.weight"], tokens)
        for index in range(layout.blocks):
            block = f"blk.{index}"
            attended = self._attention(self._norm(x, f"{block}.attn_norm"), index)
            if index == layout.blocks - 1:
                # The other tokens have given their keys and values, which is all they are for.
                x, attended = g.get_rows(c, x, outputs), g.get_rows(c, attended, outputs)
            x = g.add(c, x, self._linear(attended, f"{block}.attn_output"))
            x = g.add(c, x, self._feed_forward(self._norm(x, f"{block}.ffn_norm"), block))
        self._logits = self._linear(self._norm(x, "output_norm"), "output")
        g.set_output(self._logits)
        g.build_forward_expand(self.graph, self._logits)

    def bind(self) -> None:
        """Point `inputs` and `logits` at the memory that the graph has been given."""
        data = self._g.get_data
        self.inputs = {
            name: array_at(data(tensor), dtype, rows, columns)
            for name, (tensor, dtype, rows, columns) in self._declared.items()
        }
        shape = self._shape.outputs, self._layout.vocabulary
        self.logits = array_at(data(self._logits), np.float32, *shape)

    def free(self) -> None:
        self._g.free(self._c)

    def _input(self, name: str, columns: int, rows: int = 1, kind: int = I32) -> Pointer:
        tensor = self._g.new_tensor_2d(self._c, kind, columns, rows)
        self._g.set_input(tensor)
        self._declared[name] = (tensor, np.float16 if kind == F16 else np.int32, rows, columns)
        return tensor

    def _norm(self, x: Pointer, name: str) -> Pointer:
        g, c = self._g, self._c
        normed = g.rms_norm(c, x, self._layout.norm_epsilon)
        return g.mul(c, normed, self._weights[f"{name}.weight"])

    def _linear(self, x: Pointer, name: str) -> Pointer:
        g, c, weights = self._g, self._c, self._weights
        if right := weights.get(f"{name}.right"):
            y = g.mul_mat(c, weights[f"{name}.left"], g.mul_mat(c, right, x))
        else:
            y = g.mul_mat(c, weights[f"{name}.weight"], x)
        return g.add(c, y, bias) if (bias := weights.get(f"{name}.bias")) else y

    def _feed_forward(self, x: Pointer, block: str) -> Pointer:
        gate, up = self._linear(x, f"{block}.ffn_gate"), self._linear(x, f"{block}.ffn_up")
        return self._linear(self._g.swiglu_split(self._c, gate, up), f"{block}.ffn_down")

    def _rotated_heads(self, x: Pointer, name: str, heads: int) -> Pointer:
        """Queries or keys, as (tokens, heads, head_size)."""
        g, c, layout = self._g, self._c, self._layout
        y = g.reshape_3d(c, self._linear(x, name), layout.head_size, heads, self._shape.tokens)
        if layout.family.normalises_heads:
            y = self._norm(y, f"{name}_norm")
        divisors = self._weights.get("rope_freqs.weight")
        mode = _ROPE_PAIRS if layout.family.rotates_pairs else _ROPE_HALVES
        without_yarn = (0.0, 1.0, 32.0, 1.0)
        frequencies = (layout.rope_base, layout.rope_scale, *without_yarn)
        return g.rope_ext(c, y, self._positions, divisors, layout.head_size, mode, 0, *frequencies)

    def _cached(self, new: Pointer, cache: Pointer) -> Pointer:
        """Store this batch's keys or values, and view them all as (kv_heads, cells, head_size)."""
        g, c, layout, unit = self._g, self._c, self._layout, self._cache.element_bytes
        rows = g.reshape_2d(c, new, layout.kv_width, self._shape.tokens)
        sizes = layout.head_size, self._shape.cells, layout.kv_heads
        strides = unit * layout.kv_width, unit * layout.head_size
        return g.view_3d(c, g.set_rows(c, cache, rows, self._cells), *sizes, *strides, 0)

    def _attention(self, x: Pointer, index: int) -> Pointer:
        g, c, layout, cache = self._g, self._c, self._layout, self._cache
        q = self._rotated_heads(x, f"blk.{index}.attn_q", layout.heads)
        k = self._rotated_heads(x, f"blk.{index}.attn_k", layout.kv_heads)
        v = self._linear(x, f"blk.{index}.attn_v")
        queries = g.permute(c, q, 0, 2, 1, 3)  # (heads, tokens, head_size)
        keys, values = self._cached(k, cache.keys[index]), self._cached(v, cache.values[index])
        mixed = g.flash_attn_ext(c, queries, keys, values, self._mask, layout.head_size**-0.5, 0, 0)
        return g.reshape_2d(c, mixed, layout.heads * layout.head_size, self._shape.tokens)
