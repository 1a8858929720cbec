"""`convert`: a checkpoint in, one self-contained GGUF file out, one tensor in memory at a time."""

import logging
import math
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFValueType, GGUFWriter

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.prompting import prompter_for
from edge_rec.convert.architecture import Planned, check_supported, plan_tensors, write_settings
from edge_rec.convert.options import Quant
from edge_rec.convert.quantize import (
    FILE_TYPES,
    fitting_type,
    quantize,
    stored_bytes,
    wanted_type,
)
from edge_rec.convert.vocabulary import write_vocabulary
from edge_rec.core import progress
from edge_rec.core.writing import new_file
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.encoding import share_joined_differently
from edge_rec.prompts.items import fingerprint
from edge_rec.prompts.spec import SpecRequest
from edge_rec.runtime.bundle import Bundle

log = logging.getLogger(__name__)

Kinds = dict[str, GGMLQuantizationType]


def convert(
    checkpoint: Checkpoint, dataset: Dataset, out: Path, *, request: SpecRequest, quant: Quant
) -> dict[str, Any]:
    check_supported(checkpoint)
    prompter = prompter_for(checkpoint, dataset, request)
    trained_here = "training" in checkpoint.provenance
    if not trained_here and (
        share := share_joined_differently(prompter, dataset, checkpoint.tokenizer)
    ):
        log.warning(
            "For %.0f%% of sample prompts, joining the pieces gives other tokens than tokenizing "
            "the whole text, which is what %s may have been trained on. `edge-rec prompt` "
            "shows the tokens used.",
            *(100 * share, checkpoint.name),
        )
    tensors = plan_tensors(checkpoint)
    kinds = _choose_types(tensors, quant)
    provenance = checkpoint.provenance | {
        "quant": quant,
        "dataset": dataset.name,
        "synthetic": dataset.synthetic,
    }
    bundle = Bundle(prompter, fingerprint(dataset, prompter.spec), provenance)

    architecture = checkpoint.family.architecture
    with new_file(out) as draft, closing(GGUFWriter(draft, architecture)) as writer:
        writer.add_name(f"edge-rec recommender for {dataset.label}")
        writer.add_file_type(FILE_TYPES[quant])
        writer.add_quantization_version(GGML_QUANT_VERSION)
        write_settings(writer, checkpoint.config)
        write_vocabulary(writer, checkpoint)
        _write_bundle(writer, bundle)
        _write_tensors(writer, tensors, kinds, f"Writing {out.name}")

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
    wanted = {t.name: wanted_type(quant, t.shape, is_head=t.is_head) for t in tensors}
    kinds = {t.name: fitting_type(wanted[t.name], t.shape) for t in tensors}
    if misfits := [t for t in tensors if kinds[t.name] != wanted[t.name]]:
        log.warning(
            "%d tensors stay f16, because %s needs rows that are a multiple of 32 long: %s has %d.",
            *(len(misfits), quant, misfits[0].name, misfits[0].shape[-1]),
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
            values = tensor.load().contiguous().numpy()
            writer.write_tensor_data(quantize(tensor.name, values, kinds[tensor.name]))
            update(done, "")
