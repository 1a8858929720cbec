"""Writing a GGUF file, one tensor in memory at a time."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFValueType,
    GGUFWriter,
)
from numpy.typing import NDArray

from edge_rec.convert.code_check import check_codes
from edge_rec.convert.options import Quant
from edge_rec.convert.quantize import FILE_TYPES, fitting_type, quantize, stored_bytes, wanted_type
from edge_rec.core import progress
from edge_rec.core.writing import new_file
from edge_rec.data.dataset import Dataset
from edge_rec.runtime.bundle import Bundle

log = logging.getLogger(__name__)

Kinds = dict[str, GGMLQuantizationType]


@dataclass(frozen=True)
class Planned:
    """A tensor of the file, to be read only when its turn comes."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], NDArray[Any]]
    is_head: bool = False
    as_is: GGMLQuantizationType | None = None
    """If set, `load` gives data of this type, to be copied. Otherwise it gives float32."""


@dataclass(frozen=True)
class Contents:
    architecture: str
    write_settings: Callable[[GGUFWriter], None]
    """Adds the keys that llama.cpp reads: the model's shape and its tokenizer."""
    tensors: list[Planned]
    bundle: Bundle


def write_gguf(contents: Contents, dataset: Dataset, out: Path, quant: Quant) -> dict[str, Any]:
    """Write the file, and return what `convert` reports of it."""
    tensors = contents.tensors
    kinds = _choose_types(tensors, quant)
    facts = {"quant": quant, "dataset": dataset.name, "synthetic": dataset.synthetic}
    bundle = replace(contents.bundle, provenance=contents.bundle.provenance | facts)
    with new_file(out) as draft:
        with closing(GGUFWriter(draft, contents.architecture)) as writer:
            writer.add_name(f"edge-rec recommender for {dataset.label}")
            writer.add_file_type(FILE_TYPES[quant])
            writer.add_quantization_version(GGML_QUANT_VERSION)
            contents.write_settings(writer)
            _write_bundle(writer, bundle)
            _write_tensors(writer, tensors, kinds, f"Writing {out.name}")
        if bundle.prompter.spec.item_format != "title" and "training" not in bundle.provenance:
            check_codes(draft, bundle.prompter, dataset)

    sizes = {t.name: stored_bytes(kinds[t.name], t.shape) for t in tensors}
    return {
        "file": str(out),
        "dataset": dataset.label,
        "quant": quant,
        "file_bytes": out.stat().st_size,
        "weight_bytes": sum(sizes.values()),
        "layer_bytes": sum(size for name, size in sizes.items() if name.startswith("blk.")),
        "bits_per_weight": 8 * sum(sizes.values()) / sum(math.prod(t.shape) for t in tensors),
        "tensor_types": dict(Counter(kind.name.lower() for kind in kinds.values())),
    }


def _choose_types(tensors: list[Planned], quant: Quant) -> Kinds:
    blocks = len({t.name.split(".")[1] for t in tensors if t.name.startswith("blk.")})
    kinds, misfits = {}, []
    for tensor in tensors:
        if tensor.as_is is not None or len(tensor.shape) == 1:
            kinds[tensor.name] = tensor.as_is or GGMLQuantizationType.F32
            continue
        wanted = wanted_type(quant, tensor.name, is_head=tensor.is_head, blocks=blocks)
        kinds[tensor.name] = fitting_type(wanted, tensor.shape)
        if kinds[tensor.name] != wanted:
            misfits.append((tensor, wanted))
    if misfits:
        first, wanted = misfits[0]
        log.warning(
            "%d tensors are stored in a larger type. %s, for one, is %s: its rows are %d long, "
            "and %s needs a multiple of %d.",
            *(len(misfits), first.name, kinds[first.name].name.lower(), first.shape[-1]),
            *(wanted.name.lower(), GGML_QUANT_SIZES[wanted][0]),
        )
    return kinds


def _write_bundle(writer: GGUFWriter, bundle: Bundle) -> None:
    for key, value in bundle.to_metadata().items():
        if isinstance(value, int):
            writer.add_uint32(key, value)
        elif isinstance(value, str):
            writer.add_string(key, value)
        elif isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), GGUFValueType.ARRAY, GGUFValueType.INT32)
        else:
            writer.add_array(key, value)


def _write_tensors(writer: GGUFWriter, tensors: list[Planned], kinds: Kinds, title: str) -> None:
    for tensor in tensors:
        kind = kinds[tensor.name]
        size = stored_bytes(kind, tensor.shape)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with progress.task(title, len(tensors), "tensors") as update:
        for done, tensor in enumerate(tensors, 1):
            values = tensor.load()
            if tensor.as_is is None:
                values = quantize(tensor.name, values, kinds[tensor.name])
            writer.write_tensor_data(values)
            update(done, "")
