"""The `llama` engine: stock llama.cpp, with each branch a sequence of its own."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import numpy as np
from numpy.typing import NDArray

from edge_rec.core.errors import UserError
from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.bindings.ggml import F32, first_error, new_thread_pool
from edge_rec.runtime.bindings.llama import cpu_backend_alone, llama, llama_extras, load_model
from edge_rec.runtime.engines.base import BATCH, Capacity, Engine, Outputs
from edge_rec.runtime.engines.copied_states import SPARE_STATES, CopiedStates
from edge_rec.runtime.engines.llama_sequences import Sequences
from edge_rec.runtime.engines.shared_cells import SharedCells
from edge_rec.runtime.files.gguf_file import GgufFile

MOST_BRANCHES = 256
_PASS_ON_CPU = 128
"""A CPU reads this many tokens in a pass, because the compute buffer grows with them."""
_UNQUANTIZED = {0, 1, 30}
"""f32, f16 and bf16. llama.cpp may repack any other type, by the CPU, and a mapped file would then
stay resident beside the copy."""


class LlamaEngine(Engine):
    name = "llama"

    def __init__(
        self,
        file: GgufFile,
        capacity: Capacity,
        threads: int,
        cache_type: int,
        gpu_layers: int,
        beams: int,
        among: Ints | None,
    ) -> None:
        """A recurrent or hybrid model holds the states of `beams` branches, and rereads others."""
        super().__init__(capacity, among)
        if file.factored:
            raise UserError(
                f"{file.path} holds SVD factors, which llama.cpp has no layer for. "
                "Use --engine ggml."
            )
        if capacity.branches > MOST_BRANCHES:
            raise UserError(
                f"The llama engine holds at most {MOST_BRANCHES} beams, not {capacity.branches}. "
                "Lower --beams or --batch, or use --engine ggml."
            )
        self._lib = lib = llama()
        if gpu_layers and not lib.llama_supports_gpu_offload():
            raise UserError(
                "--gpu-layers needs a llama-cpp-python that was built with Metal or CUDA, and a "
                "GPU. This one finds none."
            )
        self._path, self._on_gpu, self._of_context = file.path, gpu_layers > 0, ExitStack()
        self._threads, self._cache_type = threads, cache_type
        with ExitStack() as owned:
            self._pool = new_thread_pool(threads, owned)
            mapped = _UNQUANTIZED.issuperset(tensor.type for tensor in file.tensors.values())
            with self._backends():
                self.model = load_model(file.source, gpu_layers=gpu_layers, mapped=mapped)
            owned.callback(lib.llama_model_free, self.model)
            self._check_decoder(file)
            self._states = 0
            """How many states a recurrent or hybrid model holds. Any other has none."""
            if lib.llama_model_is_recurrent(self.model) or lib.llama_model_is_hybrid(self.model):
                self._states = min(min(beams, capacity.branches) + SPARE_STATES, MOST_BRANCHES)
                self.cells = capacity.tokens
            self._batch = lib.llama_batch_init(BATCH, 0, 1)
            owned.callback(lib.llama_batch_free, self._batch)
            owned.callback(self._of_context.close)
            self._new_cache(self.cells)
            self._owned = owned.pop_all()

    def _backends(self) -> AbstractContextManager[None]:
        return nullcontext() if self._on_gpu else cpu_backend_alone()

    def _new_cache(self, cells: int) -> None:
        """llama.cpp writes to all of a new cache, so its whole size stays resident."""
        lib, states = self._lib, self._states
        self._of_context.close()
        held = Capacity(cells * (2 if states else 1), states or self.capacity.branches)
        with self._backends():
            self.context = lib.llama_init_from_model(self.model, self._params(held))
        if not self.context:
            raise UserError(f"llama.cpp cannot start {self._path}: {first_error()}.")
        self._of_context.callback(lib.llama_free, self.context)
        llama_extras().llama_attach_threadpool(self.context, self._pool, self._pool)
        vocabulary = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self.model))
        sequences = Sequences(self.context, self._batch, vocabulary, held.branches)
        self._tree: CopiedStates | SharedCells = (
            CopiedStates(sequences, self._positions, cells)
            if states
            else SharedCells(sequences, self._positions)
        )

    def _check_decoder(self, file: GgufFile) -> None:
        lib, model = self._lib, self.model
        architecture = file.get("general.architecture", str)
        causal = file.metadata.get(f"{architecture}.attention.causal", True)
        if not causal or lib.llama_model_is_diffusion(model) or lib.llama_model_has_encoder(model):
            raise UserError(
                f"{file.path} ({architecture}) is not a decoder that predicts the next token."
            )

    def _params(self, held: Capacity) -> object:
        params = self._lib.llama_context_default_params()
        params.n_ctx = max(held.tokens, BATCH)
        params.n_batch = BATCH
        params.n_ubatch = BATCH if self._on_gpu else max(_PASS_ON_CPU, held.branches)
        params.n_seq_max = held.branches
        params.n_threads = params.n_threads_batch = self._threads
        params.type_k = params.type_v = self._cache_type
        if self._cache_type == F32:  # llama.cpp's flash attention would round the cache to f16.
            params.flash_attn_type = self._lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.kv_unified = params.swa_full = params.no_perf = True
        params.op_offload = params.offload_kqv = self._on_gpu
        return params

    def _forward(
        self, first: int, tokens: list[int], parents: list[int], asking: NDArray[np.bool_]
    ) -> Iterator[Outputs]:
        return self._tree.forward(first, tokens, parents, asking.tolist())

    def keep(self, nodes: Sequence[int]) -> None:
        self._tree.keep(nodes)

    def use_threads(self, count: int) -> None:
        self._threads = count
        if self.cells:
            self._lib.llama_set_n_threads(self.context, count, count)

    def close(self) -> None:
        self._owned.close()
