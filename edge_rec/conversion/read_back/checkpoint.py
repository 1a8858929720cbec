"""A dense GGUF file as a checkpoint again, so that it can be compressed."""

import logging
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from edge_rec.checkpoint.gemma import FULL, SLIDING
from edge_rec.checkpoint.metadata import CheckpointMetadata, new_checkpoint
from edge_rec.conversion.quantize.ggml_types import quantized_among
from edge_rec.conversion.quantize.rounding import read_values
from edge_rec.conversion.read_back.layout import (
    compressible_layout,
    granite_multipliers,
    obstacle_to_compressing,
)
from edge_rec.conversion.read_back.tokenizer import read_tokenizer
from edge_rec.conversion.write.architecture import gguf_name
from edge_rec.core import progress
from edge_rec.core.cache_key import cache_key
from edge_rec.core.errors import UserError
from edge_rec.core.families import query_divisor
from edge_rec.core.provenance import with_origin
from edge_rec.core.reading import file_digest
from edge_rec.core.writing import write_json
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.items import fingerprint
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.engines.ggml_layout import Layout
from edge_rec.runtime.files.bundle import bundle_for
from edge_rec.runtime.files.checksum import check_weights
from edge_rec.runtime.files.gguf_file import GgufFile, read_gguf

log = logging.getLogger(__name__)

_LLAMA3_SCALINGS = [
    {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    for factor in (8.0, 32.0)
]
"""The RoPE scalings of Llama 3.1 and 3.2. A file has only the resulting frequencies."""


def read_back_key(source: Path, dataset: Dataset, prompt: PromptOptions) -> str:
    spec = bundle_for(read_gguf(source), dataset, prompt).prompter.spec
    inputs = [file_digest(source), source.name, fingerprint(dataset, spec)]
    return cache_key("read_back", spec.as_stored(), inputs)


def read_back(source: Path, dataset: Dataset, prompt: PromptOptions, out: Path) -> None:
    file = read_gguf(source)
    check_weights(file)
    bundle = bundle_for(file, dataset, prompt)
    if file.factored or "compression" in bundle.provenance or "trimmed_from" in bundle.provenance:
        raise UserError(f"{source} is compressed or trimmed already. Name its dense model.")
    if len(bundle.prompter.catalog.added) or len(bundle.prompter.catalog.withdrawn):
        raise UserError(
            f"{source} was updated. Run the file from before that, and update the result."
        )
    if obstacle := obstacle_to_compressing(file):
        raise UserError(f"{source} cannot be compressed, since it has {obstacle}.")
    layout = compressible_layout(file)
    if rounded := quantized_among({tensor.type for tensor in file.tensors.values()}):
        log.warning(
            "%s is quantized (%s). That loss stays in every variant, even in the reference.",
            *(source, rounded),
        )
    tokenizer, model = read_tokenizer(file), _skeleton(file, layout)
    catalog, spec = bundle.prompter.catalog, bundle.prompter.spec
    end = -len(bundle.prompter.pieces.terminator) or None
    numbered = enumerate(catalog.ids) if spec.own_codes else ()
    codes = {
        id: tuple(tokenizer.convert_ids_to_tokens(catalog.paths[n][:end])) for n, id in numbered
    }
    provenance = with_origin(bundle.provenance, lambda: file_digest(source)).copy()
    provenance.pop("merged", None)
    recorded = {key: value for key, value in bundle.answering.items() if key != "engine"}
    metadata = CheckpointMetadata(
        spec, bundle.fingerprint, {}, provenance, codes, bundle.fit, recorded
    )
    with new_checkpoint(out) as folder:
        _write_weights(file, layout, [name for name, _ in model.named_parameters()], folder)
        model.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        metadata.write(folder)


def _values(file: GgufFile, name: str) -> torch.Tensor:
    return torch.from_numpy(read_values(file, name)).squeeze(0)


def _own_settings(file: GgufFile, layout: Layout, rope: dict[str, Any]) -> dict[str, Any]:
    """Return the config's `model_type`, and the settings that differ between the families."""
    if multipliers := granite_multipliers(file):
        return {"model_type": "granite", "rope_parameters": rope, **multipliers}
    if not layout.family.is_gemma:
        return {"model_type": layout.family.architecture, "rope_parameters": rope}
    shape = layout.blocks, layout.width, layout.heads, layout.head_size
    sliding = {"rope_type": "default", "rope_theta": layout.sliding_rope_base or layout.rope_base}
    return {
        "model_type": "gemma3_text",
        "rope_parameters": {FULL: rope, SLIDING: sliding},
        "layer_types": [SLIDING if layout.slides(n) else FULL for n in range(layout.blocks)],
        "query_pre_attn_scalar": query_divisor(layout.family, *shape),
        **({"sliding_window": layout.window} if layout.window else {}),
    }


def _skeleton(file: GgufFile, layout: Layout) -> Any:
    architecture = file.get("general.architecture", str)
    linear = {"rope_type": "linear", "factor": 1 / layout.rope_scale}
    plain = {"rope_type": "default"} if layout.rope_scale == 1 else linear
    for scaling in _LLAMA3_SCALINGS if "rope_freqs.weight" in file.tensors else [plain]:
        config = AutoConfig.for_model(
            **_own_settings(file, layout, {**scaling, "rope_theta": layout.rope_base}),
            vocab_size=layout.vocabulary,
            hidden_size=layout.width,
            intermediate_size=layout.feed_forward,
            num_hidden_layers=layout.blocks,
            num_attention_heads=layout.heads,
            num_key_value_heads=layout.kv_heads,
            head_dim=layout.head_size,
            max_position_embeddings=file.get(f"{architecture}.context_length", int),
            rms_norm_eps=layout.norm_epsilon,
            tie_word_embeddings="output.weight" not in file.tensors,
            attention_bias="blk.0.attn_output.bias" in file.tensors,
            mlp_bias="blk.0.ffn_up.bias" in file.tensors,
            **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
        )
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        if scaling is plain:
            return model
        unscaled = layout.rope_base ** (-torch.arange(0, layout.head_size, 2) / layout.head_size)
        divisors = unscaled / type(model.model.rotary_emb)(config).inv_freq
        if torch.allclose(divisors, _values(file, "rope_freqs.weight"), rtol=1e-4):
            return model
    raise UserError(f"The RoPE scaling of {file.path} cannot be read back. Name its checkpoint.")


def _as_in_checkpoint(tensor: torch.Tensor, name: str, layout: Layout) -> torch.Tensor:
    if layout.family.rotates_pairs and ("q_proj" in name or "k_proj" in name):
        pairs = tensor.unflatten(0, (-1, layout.head_size // 2, 2))
        return pairs.transpose(1, 2).reshape(tensor.shape)
    return tensor - 1 if layout.family.is_gemma and name.endswith("norm.weight") else tensor


def _write_weights(file: GgufFile, layout: Layout, names: list[str], folder: Path) -> None:
    """Write the checkpoint's weights, a block at a time."""
    stored = {name: gguf_name(name, layout.family) for name in names}
    if odd := {*stored.values()} ^ (file.tensors.keys() - {"rope_freqs.weight"}):
        raise UserError(f"{file.path} differs from its family in {min(odd)}. Name its checkpoint.")
    shards = [list(group) for _, group in groupby(names, lambda name: name.split(".")[:3])]
    homes: dict[str, str] = {}
    with progress.task("Reading the file's weights", len(shards), "parts") as update:
        for number, shard in enumerate(shards, 1):
            home = f"model-{number:05}-of-{len(shards):05}.safetensors"
            homes |= dict.fromkeys(shard, home)
            tensors = {n: _as_in_checkpoint(_values(file, stored[n]), n, layout) for n in shard}
            save_file(tensors, folder / home, {"format": "pt"})
            update(number, "")
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})
