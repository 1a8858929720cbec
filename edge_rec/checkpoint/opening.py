"""Opening a checkpoint, and refusing one whose files do not agree with each other."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer
from transformers.utils import logging as transformers_logging

from edge_rec.checkpoint import adapter
from edge_rec.checkpoint.checkpoint import EMBEDDING, HEAD, Checkpoint
from edge_rec.checkpoint.locate import locate
from edge_rec.checkpoint.metadata import CheckpointMetadata
from edge_rec.checkpoint.tokenizer import CheckpointTokenizer
from edge_rec.checkpoint.weights import Weights, weight_files
from edge_rec.core.errors import UserError
from edge_rec.core.families import FAMILIES
from edge_rec.core.inputs import protect
from edge_rec.core.reading import read_json_object


def open_checkpoint(source: str) -> Checkpoint:
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    base = folder = locate(source)
    if (folder / adapter.CONFIG).exists():
        base = adapter.base_of(folder)
        config = _read_config(base, str(base))
        weights: Weights = adapter.AdaptedWeights(folder, base, config.tie_word_embeddings)
        config.vocab_size = weights.shapes.get(EMBEDDING, [config.vocab_size])[0]
        tokenizer = _read_tokenizer(folder if _has_tokenizer(folder) else base, source)
    else:
        config = _read_config(folder, source)
        weights = Weights(weight_files(folder))
        tokenizer = _read_tokenizer(folder, source)
    checkpoint = Checkpoint(
        source, folder, config, tokenizer, weights, CheckpointMetadata.read(folder)
    )
    _check_tensors(checkpoint)
    protect(
        *weights.files,
        *(f for home in {folder, base} for f in home.iterdir() if f.suffix != ".gguf"),
    )
    return checkpoint


def _read_config(folder: Path, source: str) -> Any:
    if not (folder / "config.json").exists():
        raise UserError(f"{source} is not a checkpoint: it has no config.json.")
    stated = read_json_object(folder / "config.json")
    kind = stated.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(
            f"{source} has the architecture {kind!r}, which edge-rec cannot build from. "
            f"It knows {', '.join(FAMILIES)}."
        )
    if stated.get("quantization_config"):
        raise UserError(f"{source} is already quantized. Start from its 16- or 32-bit weights.")
    try:
        return AutoConfig.for_model(**stated)
    except Exception as error:  # Config validation raises whatever the faulty value leads to.
        raise UserError(f"{folder / 'config.json'} is not a valid config: {error}") from error


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / f).exists() for f in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def _read_tokenizer(folder: Path, source: str) -> CheckpointTokenizer:
    # Without these files transformers would make up an empty tokenizer, and say nothing.
    if not _has_tokenizer(folder):
        raise UserError(f"{source} has no tokenizer. Copy the model's tokenizer files into it.")
    try:
        return CheckpointTokenizer(AutoTokenizer.from_pretrained(folder))
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise UserError(f"Cannot read the tokenizer of {source}: {error}") from error


def _check_tensors(checkpoint: Checkpoint) -> None:
    stored, source = checkpoint.weights.shapes, checkpoint.name
    if EMBEDDING not in stored:
        raise UserError(f"{source} lacks the tensor {EMBEDDING}. Is it a causal language model?")
    for name, shape in checkpoint.shapes.items():
        if name not in stored:
            raise UserError(f"{source} lacks the tensor {name}. Is one of its files missing?")
        if stored[name] != shape:
            raise UserError(f"{source}: {name} is {stored[name]}, but its config says {shape}.")
    extra = [n for n in stored if n not in checkpoint.shapes and n != HEAD and "rotary" not in n]
    if extra:
        raise UserError(f"{source} holds a tensor that its config has no place for: {extra[0]}.")
    rows, tokenizer = stored[EMBEDDING][0], checkpoint.tokenizer
    # A tokenizer class may add a padding or unknown token of its own, which no prompt holds.
    idle = {tokenizer.inner.pad_token, tokenizer.inner.unk_token}
    if any(n >= rows and token not in idle for token, n in tokenizer.vocabulary.items()):
        raise UserError(
            f"The tokenizer of {source} has {len(tokenizer.vocabulary)} tokens, but the model has "
            f"only {rows} embedding rows. Were tokens added without resizing it?"
        )
