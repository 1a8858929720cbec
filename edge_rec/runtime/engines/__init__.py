"""Choosing and starting an engine."""

from dataclasses import replace

from edge_rec.core.errors import UserError
from edge_rec.core.machine import default_threads
from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.bindings.ggml import F16, F32
from edge_rec.runtime.engines.base import Capacity, Engine
from edge_rec.runtime.engines.ggml_engine import GgmlEngine
from edge_rec.runtime.engines.ggml_layout import fits_ggml
from edge_rec.runtime.engines.llama_engine import MOST_BRANCHES, LlamaEngine
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.options import EngineName, ServingOptions


def engine_for(file: GgufFile, serving: ServingOptions) -> EngineName:
    """Return the engine that is named, or else `ggml` wherever it can run the file."""
    is_ours = file.factored or (fits_ggml(file) and not serving.gpu_layers)
    return serving.engine or ("ggml" if is_ours else "llama")


def open_engine(
    file: GgufFile,
    capacity: Capacity,
    serving: ServingOptions = ServingOptions(),
    among: Ints | None = None,
) -> Engine:
    """`among` is as in `Engine`."""
    threads = serving.threads or default_threads()
    # An f32 file is a reference, so its cache rounds nothing either.
    cache = F32 if all(tensor.type == F32 for tensor in file.tensors.values()) else F16
    if engine_for(file, serving) == "llama":
        beams = max(serving.beams, serving.k) * serving.batch
        # Exact search makes do with the branches that there are, as long as its beam fits.
        fewest = min(capacity.branches, beams) if serving.spare_tokens else capacity.branches
        branches = max(fewest, min(capacity.branches, MOST_BRANCHES))
        capacity = replace(capacity, branches=branches)
        return LlamaEngine(file, capacity, threads, cache, serving.gpu_layers, beams, among)
    if serving.gpu_layers:
        raise UserError("--gpu-layers needs the llama engine, and so a dense file.")
    return GgmlEngine(file, capacity, threads, cache, among)
