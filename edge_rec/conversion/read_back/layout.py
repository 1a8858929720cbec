"""Tells whether a GGUF file can be compressed. This needs no torch."""

from dataclasses import replace

from edge_rec.runtime.engines.ggml_layout import Layout, UnsupportedLayout, read_layout, unsupported
from edge_rec.runtime.files.gguf_file import GgufFile

_GRANITE = "granite"
_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}


def obstacle_to_compressing(file: GgufFile) -> str:
    """Return what the file has that keeps it from being compressed, or nothing."""
    try:
        compressible_layout(file)
    except UnsupportedLayout as error:
        return error.what
    return ""


def compressible_layout(file: GgufFile) -> Layout:
    """Return a file's layout. Granite's is that of a Llama, apart from its multipliers."""
    if file.get("general.architecture", str) != _GRANITE:
        return read_layout(file)
    if not file.metadata.get("granite.rope.scaling.finetuned", True):
        raise unsupported(file, "no RoPE")
    renamed = {
        f"llama.{own}": value
        for key, value in file.metadata.items()
        if (own := key.removeprefix("granite.")) != key and own not in _MULTIPLIERS
    }
    return read_layout(replace(file, metadata=renamed | {"general.architecture": "llama"}))


def granite_multipliers(file: GgufFile) -> dict[str, float]:
    """Return a Granite's multipliers by transformers' names, or nothing for another family."""
    if file.get("general.architecture", str) != _GRANITE:
        return {}
    unset = {"attention.scale": compressible_layout(file).head_size ** -0.5}
    return {
        name: file.get(f"granite.{key}", float, 0.0) or unset.get(key, 1.0)
        for key, name in _MULTIPLIERS.items()
    }
