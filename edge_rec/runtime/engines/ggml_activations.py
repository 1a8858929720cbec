"""The `ggml` engine with each layer's activations recorded, and its inputs optionally replaced.

A variant that is given the reference's inputs at every layer shows each layer's own error, without
that of the layers before it. An input of another width is not replaced, so the last layer of a
narrowed attention or feed-forward part shows the error of that whole part.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_rec.core.machine import default_threads
from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.bindings.ggml import F32, Pointer, array_at
from edge_rec.runtime.engines.base import Capacity
from edge_rec.runtime.engines.ggml_engine import GgmlEngine
from edge_rec.runtime.engines.ggml_graph import Graph, GraphShape
from edge_rec.runtime.files.gguf_file import GgufFile

ByLayer = Mapping[str, NDArray[np.float32]]
"""(tokens, width) activations, by the layer's name in the file."""

_REPLACEABLE = ("attn_norm", "attn_output", "ffn_norm", "ffn_down", "output_norm")
"""The other layers read one of these norms, into which a method may have moved their scales."""


class Activations(NamedTuple):
    inputs: ByLayer
    """Of the layers whose inputs can be replaced."""
    outputs: ByLayer
    """Of the linear layers and the embedding."""


class _RecordingGraph(Graph):
    nodes_per_block = Graph.nodes_per_block + 16

    def __init__(self, replacements: ByLayer, *arguments: Any) -> None:
        self._replacements = replacements
        self._entering, self._leaving = dict[str, Pointer](), dict[str, Pointer]()
        super().__init__(*arguments)

    def bind(self) -> None:
        super().bind()
        for name in self._inputs.keys() & self._replacements.keys():
            self._inputs[name][:] = self._replacements[name]

    def activations(self) -> Activations:
        def copy(x: Pointer) -> NDArray[np.float32]:
            return array_at(self._g.get_data(x), np.float32, *self._shape_of(x)).copy()

        leaving = self._leaving | {"token_embd": self._entering["blk.0.attn_norm"]}
        return Activations(*({n: copy(x) for n, x in d.items()} for d in (self._entering, leaving)))

    def _shape_of(self, x: Pointer) -> tuple[int, int]:
        return self._g.nrows(x), self._g.nelements(x) // self._g.nrows(x)

    def _recorded(self, x: Pointer) -> Pointer:
        self._g.set_output(x)
        self._g.build_forward_expand(self.graph, x)
        return x

    def _replaced(self, x: Pointer, name: str) -> Pointer:
        if not name.endswith(_REPLACEABLE):
            return x
        self._entering[name] = self._recorded(self._g.cont(self._c, x))  # x may be a view.
        tokens, width = self._shape_of(x)
        fits = name in self._replacements and self._replacements[name].shape == (tokens, width)
        return self._input(name, width, tokens, F32) if fits else x

    def _norm(self, x: Pointer, name: str) -> Pointer:
        return super()._norm(self._replaced(x, name), name)

    def _linear(self, x: Pointer, name: str) -> Pointer:
        self._leaving[name] = self._recorded(super()._linear(self._replaced(x, name), name))
        return self._leaving[name]


class RecordingEngine(GgmlEngine):
    def __init__(self, file: GgufFile, tokens: int, head_tokens: Ints) -> None:
        super().__init__(file, Capacity(tokens, 1), default_threads(), F32, head_tokens)

    def record(self, tokens: list[int], parents: list[int], inputs: ByLayer) -> Activations:
        """Add tokens in one pass, as `extend` does, with `inputs` in place of the layers' own."""
        self._replacements = inputs
        self._forget_graphs()
        [_] = self._add(tokens, parents, np.ones(len(tokens), bool))
        return self._recording.activations()

    def _new_graph(self, shape: GraphShape) -> Graph:
        parts = self._layout, self.weights, self._cache, shape
        self._recording = _RecordingGraph(self._replacements, *parts)
        return self._recording
