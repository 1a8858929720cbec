"""Where the `ggml` engine's weights and KV cache live."""

import mmap
from collections import defaultdict
from contextlib import ExitStack

import numpy as np

from edge_rec.core.families import LINEAR_GROUPS
from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.bindings.ggml import F32, Pointer, ggml, new_context, repacking_buffer_types
from edge_rec.runtime.engines.ggml_layout import Layout
from edge_rec.runtime.files.gguf_file import GgufFile, StoredTensor

_GROUP_OF = {name: n for n, group in enumerate(LINEAR_GROUPS) for name in group.values()}


def _lend(memory: mmap.mmap, owned: ExitStack) -> tuple[Pointer, Pointer]:
    """Return a ggml buffer over a mapping, and the mapping's address."""
    g = ggml()
    owned.callback(memory.close)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    buffer = g.backend_cpu_buffer_from_ptr(address, len(memory))
    owned.callback(g.backend_buffer_free, buffer)
    return buffer, address


class GgmlWeights:
    """A file's tensors: repacked where this CPU has a faster kernel, else mapped.

    Right factors that share an input are stacked into one tensor, under the first one's name.
    """

    def __init__(
        self, file: GgufFile, backend: Pointer, owned: ExitStack, head_tokens: Ints | None = None
    ) -> None:
        """With `head_tokens`, the head has only their rows."""
        g = ggml()
        self._file, self._owned, self.is_head_cut = file, owned, head_tokens is not None
        self._device = g.backend_get_device(backend)
        self._buffer_types = repacking_buffer_types()
        stored = {"output.weight": file.tensors["token_embd.weight"]} | file.tensors
        self._context = new_context(len(stored) * (1 + 3 * len(self._buffer_types)))
        owned.callback(g.free, self._context)
        with file.source.open("rb") as opened:
            buffer, base = _lend(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ), owned)

        self.tensors: dict[str, Pointer] = {}
        self.repacked: list[str] = []
        self.stacked: dict[str, tuple[str, int, int]] = {}
        """Maps each stacked factor to its stack's name, and its first row and rows in it."""
        for name, parts in self._stack(stored).items():
            multiplied = name != "token_embd.weight" and parts[0].type != F32
            rows = head_tokens if name == "output.weight" else None
            if multiplied and (repacked := self._repack(parts, rows)):
                self.tensors[name] = repacked
                self.repacked.append(name)
            elif len(parts) > 1 or rows is not None:
                self.tensors[name], copy = self._allocate(g.backend_cpu_buffer_type(), parts, rows)
                self._load(self.tensors[name], copy, parts, rows)
            else:
                self.tensors[name] = self._describe(parts)
                g.backend_tensor_alloc(buffer, self.tensors[name], base + parts[0].offset)

    def _stack(self, stored: dict[str, StoredTensor]) -> dict[str, list[StoredTensor]]:
        alike = defaultdict(list)
        for name, tensor in stored.items():
            block, _, layer = name.removesuffix(".right").rpartition(".")
            group = _GROUP_OF.get(layer) if name.endswith(".right") else None
            alike[name if group is None else (block, group, tensor.type)].append(name)
        for names in (names for names in alike.values() if len(names) > 1):
            first = 0
            for name in names:
                self.stacked[name] = names[0], first, stored[name].shape[0]
                first += stored[name].shape[0]
        return {names[0]: [stored[name] for name in names] for names in alike.values()}

    def _describe(self, parts: list[StoredTensor], rows: Ints | None = None) -> Pointer:
        count = sum(part.shape[0] for part in parts) if rows is None else len(rows)
        return ggml().new_tensor_2d(self._context, parts[0].type, parts[0].shape[1], count)

    def _allocate(
        self, kind: Pointer, parts: list[StoredTensor], rows: Ints | None
    ) -> tuple[Pointer, Pointer]:
        """Return a tensor for `parts`, and the buffer that it has to itself."""
        g, tensor = ggml(), self._describe(parts, rows)
        size = g.backend_buft_get_alloc_size(kind, tensor)
        if not (buffer := g.backend_buft_alloc_buffer(kind, size)):
            raise MemoryError
        g.backend_tensor_alloc(buffer, tensor, g.backend_buffer_get_base(buffer))
        return tensor, buffer

    def _load(
        self, tensor: Pointer, buffer: Pointer, parts: list[StoredTensor], rows: Ints | None
    ) -> None:
        """Read, not mapped, so that the file's copy does not stay resident as well."""
        self._owned.callback(ggml().backend_buffer_free, buffer)
        read = [self._file.read(part) for part in parts]
        data = np.concatenate(read) if len(read) > 1 else read[0]
        if rows is not None:
            data = data.reshape(parts[0].shape[0], -1)[rows].ravel()
        ggml().backend_tensor_set(tensor, data.ctypes.data, 0, len(data))

    def _repack(self, parts: list[StoredTensor], rows: Ints | None) -> Pointer | None:
        """Repack a tensor if a buffer type takes a matmul of it, which differs between CPUs."""
        g = ggml()
        for kind in self._buffer_types:
            tensor, buffer = self._allocate(kind, parts, rows)
            inputs = g.new_tensor_2d(self._context, F32, parts[0].shape[1], 512)
            if g.backend_dev_supports_op(self._device, g.mul_mat(self._context, tensor, inputs)):
                self._load(tensor, buffer, parts, rows)
                return tensor
            g.backend_buffer_free(buffer)
        return None


class KvCache:
    """Every block's keys as (streams, cells, kv_width), and its values as a matmul wants them:
    (streams, kv_width, cells).
    """

    def __init__(
        self, layout: Layout, streams: int, cells: int, kind: int, owned: ExitStack
    ) -> None:
        g = ggml()
        self.streams, self.cells, self._layout = streams, cells, layout
        self.row_starts = np.arange(layout.kv_width, dtype=np.int32) * cells
        """Where each channel of a stream's values starts."""
        self.element_bytes = 4 if kind == F32 else 2
        context = new_context(2 * layout.blocks)
        owned.callback(g.free, context)
        each = streams * cells * layout.kv_width * self.element_bytes
        # Anonymous pages read as zeros, as masked cells must, and cost nothing until written.
        self._memory = mmap.mmap(-1, 2 * layout.blocks * each, flags=mmap.MAP_PRIVATE)
        buffer, base = _lend(self._memory, owned)
        tensors = []
        for index in range(2 * layout.blocks):
            tensors.append(g.new_tensor_2d(context, kind, layout.kv_width, streams * cells))
            g.backend_tensor_alloc(buffer, tensors[-1], base + index * each)
        self.keys, self.values = tensors[::2], tensors[1::2]

    def share(self, count: int) -> None:
        """Copy the first stream's first `count` cells into the other streams."""
        if self.streams > 1:
            elements = np.frombuffer(self._memory, f"f{self.element_bytes}")
            by_stream = self._layout.blocks, 2, self.streams
            keys = elements.reshape(*by_stream, self.cells, -1)[:, 0, :, :count]
            values = elements.reshape(*by_stream, -1, self.cells)[:, 1, :, :, :count]
            keys[:, 1:], values[:, 1:] = keys[:, :1], values[:, :1]
