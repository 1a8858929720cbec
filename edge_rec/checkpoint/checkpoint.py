"""An opened checkpoint: checked against its config, with its weights still on disk."""

import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from edge_rec.checkpoint.card import Card
from edge_rec.checkpoint.factored import FactoredLinear
from edge_rec.checkpoint.locate import locate
from edge_rec.checkpoint.tokenizer import CheckpointTokenizer
from edge_rec.checkpoint.weights import Shape, Weights, weight_files
from edge_rec.core.errors import UserError
from edge_rec.core.families import FAMILIES, Family
from edge_rec.core.reading import digest, file_digest, read_json_object

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    folder: Path
    config: Any
    tokenizer: CheckpointTokenizer
    weights: Weights
    card: Card

    @property
    def family(self) -> Family:
        return FAMILIES[self.config.model_type]

    @cached_property
    def tied(self) -> bool:
        """Whether the head is the embedding. As in transformers, a different stored head wins."""
        if not self.config.tie_word_embeddings:
            return False
        stored = self.weights.stored
        return HEAD not in self.weights.shapes or torch.equal(stored(HEAD), stored(EMBEDDING))

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Every tensor that the model needs, in the order of its layers."""
        shapes = {name: tuple(p.shape) for name, p in self._skeleton().named_parameters()}
        if self.tied:
            del shapes[HEAD]
        return shapes

    @cached_property
    def digest(self) -> str:
        """Changes whenever the weights, the tokenizer or a setting does."""
        files = {*self.weights.files, *self.folder.glob("*.json"), *self.folder.glob("*.model")}
        return digest(sorted(map(file_digest, files)))

    @property
    def provenance(self) -> dict[str, Any]:
        """Where the model came from, without the layout of its owner's disk."""
        local = Path(self.name).expanduser().is_dir()
        return {"source": self.folder.resolve().name if local else self.name} | self.card.provenance

    def _skeleton(self) -> Any:
        """The model with no memory behind its tensors."""
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = False
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            for name, rank in self.card.ranks.items():
                dense = model.get_submodule(name)
                left = torch.empty(dense.out_features, rank)
                right = torch.empty(rank, dense.in_features)
                model.set_submodule(name, FactoredLinear(left, right, dense.bias))
        return model.eval()

    def rotary(self) -> Any:
        """The module that gives RoPE's cosines and sines."""
        return type(self._skeleton().model.rotary_emb)(self.config)

    def block(self, index: int) -> nn.Module:
        """One decoder block, at float32."""
        block = self._skeleton().model.layers[index]
        tensors = {key: self.weights[f"model.layers.{index}.{key}"] for key in block.state_dict()}
        block.load_state_dict(tensors, assign=True)
        return block

    def model(self) -> Any:
        """The whole model, at float32."""
        model = self._skeleton()
        tensors = {name: self.weights[name] for name in self.shapes}
        model.load_state_dict({HEAD: tensors[EMBEDDING]} | tensors, assign=True)
        model.model.rotary_emb = self.rotary()
        if self.tied:
            model.config.tie_word_embeddings = True
            model.lm_head.weight = model.model.embed_tokens.weight
        return model


def open_checkpoint(source: str) -> Checkpoint:
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    folder = locate(source)
    config = _read_config(folder, source)
    weights = Weights(weight_files(folder))
    tokenizer = _read_tokenizer(folder, source)
    checkpoint = Checkpoint(source, folder, config, tokenizer, weights, Card.read(folder))
    _check_tensors(checkpoint)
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


def _read_tokenizer(folder: Path, source: str) -> CheckpointTokenizer:
    # Without these files transformers would make up an empty tokenizer, and say nothing.
    if not any((folder / f).exists() for f in ("tokenizer.json", "tokenizer.model", "vocab.json")):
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
    tokens = max(checkpoint.tokenizer.vocabulary.values()) + 1
    if tokens > stored[EMBEDDING][0]:
        raise UserError(
            f"The tokenizer of {source} has {tokens} tokens, but the model has only "
            f"{stored[EMBEDDING][0]} embedding rows. Were tokens added without resizing it?"
        )
