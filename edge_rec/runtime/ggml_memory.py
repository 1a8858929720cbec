"""Where the `ggml` engine's weights and KV cache live."""

import ctypes
import mmap
from contextlib import ExitStack
from itertools import takewhile

import numpy as np

from edge_rec.runtime.ggml_layout import Layout
from edge_rec.runtime.gguf_file import GgufFile, StoredTensor
from edge_rec.runtime.native import F32, Pointer, ggml, new_context


def _lend(memory: mmap.mmap, owned: ExitStack) -> tuple[Pointer, Pointer]:
    """A ggml buffer over a mapping, and the mapping's address."""
    g = ggml()
    owned.callback(memory.close)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    buffer = g.backend_cpu_buffer_from_ptr(address, len(memory))
    owned.callback(g.backend_buffer_free, buffer)
    return buffer, address


def _repacking_buffer_types(device: Pointer) -> list[Pointer]:
    """The buffer types that reorder weights for this CPU's fast kernels, best first."""
    g = ggml()
    registry = g.backend_dev_backend_reg(device)
    address = g.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    if not address:
        return []
    listed = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(device)
    return list(takewhile(bool, listed)) if listed else []


class Weights:
    """A file's tensors: repacked where this CPU has a faster kernel for them, else mapped."""

    def __init__(self, file: GgufFile, backend: Pointer, owned: ExitStack) -> None:
        g = ggml()
        self._file, self._owned = file, owned
        self._device = g.backend_get_device(backend)
        self._buffer_types = _repacking_buffer_types(self._device)
        stored = {"output.weight": file.tensors["token_embd.weight"]} | file.tensors
        self._context = new_context(len(stored) * (1 + 3 * len(self._buffer_types)))
        owned.callback(g.free, self._context)
        with file.path.open("rb") as opened:
            buffer, base = _lend(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ), owned)

        self.tensors: dict[str, Pointer] = {}
        self.repacked: list[str] = []
        for name, tensor in stored.items():
            multiplied = name != "token_embd.weight" and tensor.type != F32
            if multiplied and (repacked := self._repack(tensor)):
                self.tensors[name] = repacked
                self.repacked.append(name)
            else:
                self.tensors[name] = self._describe(tensor)
                g.backend_tensor_alloc(buffer, self.tensors[name], base + tensor.offset)

    def _describe(self, tensor: StoredTensor) -> Pointer:
        return ggml().new_tensor_2d(self._context, tensor.type, *tensor.shape[::-1])

    def _repack(self, stored: StoredTensor) -> Pointer | None:
        """What repacks differs between CPUs, so each buffer type is asked about a real matmul."""
        g = ggml()
        for kind in self._buffer_types:
            tensor = self._describe(stored)
            size = g.backend_buft_get_alloc_size(kind, tensor)
            if not (buffer := g.backend_buft_alloc_buffer(kind, size)):
                raise MemoryError
            g.backend_tensor_alloc(buffer, tensor, g.backend_buffer_get_base(buffer))
            inputs = g.new_tensor_2d(self._context, F32, stored.shape[1], 512)
            if g.backend_dev_supports_op(self._device, g.mul_mat(self._context, tensor, inputs)):
                self._owned.callback(g.backend_buffer_free, buffer)
                # Read, not mapped, so that the file's copy does not stay resident as well.
                data = np.fromfile(self._file.path, np.uint8, stored.size, offset=stored.offset)
                g.backend_tensor_set(tensor, data.ctypes.data, 0, stored.size)
                return tensor
            g.backend_buffer_free(buffer)
        return None


class Cache:
    """Keys and values, each as (cells, kv_width) for every block."""

    def __init__(self, layout: Layout, cells: int, kind: int, owned: ExitStack) -> None:
        g = ggml()
        self.element_bytes = 4 if kind == F32 else 2
        context = new_context(2 * layout.blocks)
        owned.callback(g.free, context)
        each = cells * layout.kv_width * self.element_bytes
        # Anonymous pages read as zeros, as masked cells must, and cost nothing until written.
        memory = mmap.mmap(-1, 2 * layout.blocks * each, flags=mmap.MAP_PRIVATE)
        buffer, base = _lend(memory, owned)
        tensors = []
        for index in range(2 * layout.blocks):
            tensors.append(g.new_tensor_2d(context, kind, layout.kv_width, cells))
            g.backend_tensor_alloc(buffer, tensors[-1], base + index * each)
        self.keys, self.values = tensors[::2], tensors[1::2]
