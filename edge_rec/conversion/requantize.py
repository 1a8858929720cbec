"""`convert`, from a GGUF file of any architecture. This needs no torch."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import GGUFValue, GGUFValueType, LlamaFileType

from edge_rec.conversion.options import ConvertOptions
from edge_rec.conversion.quantize.ggml_types import quantized_among
from edge_rec.conversion.quantize.rounding import read_values
from edge_rec.conversion.write.contents import Contents, LazyTensor
from edge_rec.conversion.write.writer import write_file, write_gguf
from edge_rec.core.cache_key import cache_key
from edge_rec.core.errors import UserError
from edge_rec.core.provenance import with_origin
from edge_rec.core.reading import file_digest
from edge_rec.data.dataset import Dataset
from edge_rec.evaluation.leakage import having_read
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.files.bundle import Bundle, bundle_for, has_bundle
from edge_rec.runtime.files.checksum import check_weights
from edge_rec.runtime.files.gguf_file import GgufFile, read_gguf, stored_keys
from edge_rec.runtime.options import NOTHING, Settings, for_new_model
from edge_rec.runtime.search.fitting import fit_of_file

log = logging.getLogger(__name__)

# The large matrices. Norms, routers, convolutions, position tables and the like are copied.
_LAYERS = (
    r"attn_(q|k|v|qkv|output|gate|qkv_gate|q_a|q_b|kv_a_mqa|kv_b)",
    r"ffn_(gate|up|gate_up|down)(_exps|_shexp)?",
    r"ssm_(in|out|x|dt)",
    r"shortconv\.(in|out)_proj",
    r"(time|channel)_mix_(key|value|receptance|gate|output)",
)
_MATRIX = re.compile(
    rf"(token_embd|per_layer_token_embd|output|blk\.\d+\.({'|'.join(_LAYERS)}))\.(weight|left|right)"
)
_REWRITTEN = re.compile(
    r"GGUF\..*|edge_rec\..*|general\.(architecture|name|file_type|quantization_version|alignment)"
)


def requantize_key(
    source: Path,
    dataset: Dataset,
    prompt: PromptOptions,
    options: ConvertOptions,
    answering: Settings = NOTHING,
) -> str:
    bundle = bundle_for(read_gguf(source), dataset, prompt)
    catalog = [dataset.label, bundle.fingerprint, dict(dataset.titles)]
    inputs = [file_digest(source), source.name, dataset.sequences_digest, catalog]
    settings = [options.model_dump(), bundle.prompter.spec.as_stored(), {**answering}]
    return cache_key("convert", settings, inputs)


def requantize(
    source: Path,
    dataset: Dataset,
    out: Path,
    *,
    prompt: PromptOptions,
    options: ConvertOptions,
    answering: Settings = NOTHING,
) -> dict[str, Any]:
    """Write a GGUF file again at another quantization, with a prompt and a catalogue."""
    if out.resolve() == source.resolve():
        raise UserError(f"--out is the file itself, whose precision would be lost: {out}.")
    if options.rounding != "nearest":
        raise UserError(f"--rounding {options.rounding} needs the checkpoint, not a GGUF file.")
    file = read_gguf(source)
    check_weights(file)
    bundle = bundle_for(file, dataset.with_texts(needed=False), prompt)
    bundle = replace(bundle, provenance=with_origin(bundle.provenance, lambda: file_digest(source)))
    if lacking := [item for item in dataset.occurring if item not in bundle.prompter.catalog]:
        log.warning(
            "%s keeps its own catalogue, which lacks %d items of %s, such as %r. `update` adds "
            "them.",
            *(source, len(lacking), dataset.label, min(lacking)),
        )
    titles = bundle.prompter.spec.item_format == "title"
    resolved = for_new_model(answering, options.scoring, bundle.answering, titles=titles)
    bundle = replace(bundle, answering=resolved.settings)
    if titles:
        if not has_bundle(file):  # Catalogue scoring uses this dataset's counts.
            bundle = replace(bundle, provenance=having_read(bundle.provenance, dataset))
        bundle = replace(bundle, fit=fit_of_file(file, bundle.prompter, bundle.fit, dataset))
    if options.quant != "same":  # The weights are rounded anew.
        provenance = bundle.provenance.copy()
        provenance.pop("table_quant", None)
        provenance.pop("rounding_training", None)
        bundle = replace(bundle, provenance=provenance)
    contents = contents_of_file(file, bundle, as_is=options.quant == "same")
    tensors = contents.tensors
    if rounded := quantized_among({file.tensors[t.name].type for t in tensors if t.as_is is None}):
        log.warning(
            "%s is already quantized (%s), and that loss stays in the new file. For a fair row, "
            "start from a 16- or 32-bit one.",
            *(source, rounded),
        )

    kept_type = _stated_type(file) if options.quant == "same" else None
    return write_gguf(contents, dataset, out, options, kept_type)


def write_as_is(file: GgufFile, contents: Contents, out: Path, title: str) -> None:
    """Write contents that came from `file`, with every tensor in the type that it has there."""
    kinds = {name: tensor.type for name, tensor in file.tensors.items()}
    write_file(contents, kinds, _stated_type(file), out, title)


def _stated_type(file: GgufFile) -> int:
    return file.get("general.file_type", int, LlamaFileType.GUESSED)


def contents_of_file(file: GgufFile, bundle: Bundle, *, as_is: bool) -> Contents:
    head = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
    tensors = [_plan(file, name, is_head=name == head, as_is=as_is) for name in file.tensors]
    copied = stored_keys(file, lambda key: not _REWRITTEN.fullmatch(key))
    settings = {
        key: GGUFValue(value, GGUFValueType(kind), GGUFValueType(element or 0))
        for key, (value, kind, element) in copied.items()
        if value not in ([], b"")
    }
    return Contents(file.get("general.architecture", str), settings, tensors, bundle)


def _plan(file: GgufFile, name: str, *, is_head: bool, as_is: bool) -> LazyTensor:
    stored = file.tensors[name]
    shape = stored.shape[1:] if stored.shape[0] == 1 else stored.shape
    if not as_is and _MATRIX.fullmatch(name):
        return LazyTensor(name, shape, lambda: read_values(file, name).reshape(shape), is_head)
    rows = *shape[:-1], -1
    return LazyTensor(name, shape, lambda: file.read(stored).reshape(rows), is_head, stored.type)
