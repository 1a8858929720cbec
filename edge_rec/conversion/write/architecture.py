"""A checkpoint's settings and tensors under llama.cpp's names."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.gemma import FULL, SLIDING
from edge_rec.checkpoint.weights import EMBEDDING, HEAD
from edge_rec.conversion.quantize.inputs import LayerInputs
from edge_rec.conversion.write.contents import LazyTensor
from edge_rec.core.errors import UserError
from edge_rec.core.families import LINEARS, Family, query_divisor

_OUTSIDE_BLOCKS = {
    EMBEDDING: "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    HEAD: "output.weight",
    "model.embed_tokens.left": "token_embd.left",
    "lm_head.right": "output.right",
}


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rope(config: Any) -> dict[str, Any]:
    """Return the RoPE of the blocks that attend to every token."""
    return config.rope_parameters.get(FULL, config.rope_parameters)


def _gemma_problem(config: Any, family: Family) -> str | None:
    shape = config.num_hidden_layers, config.hidden_size, config.num_attention_heads
    if config.query_pre_attn_scalar != query_divisor(family, *shape, config.head_dim):
        return f"the query scale {config.query_pre_attn_scalar}"
    if config.rope_parameters[SLIDING]["rope_type"] != "default":
        return "RoPE scaling in its sliding windows"
    unlike = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    return next((key for key in unlike if getattr(config, key)), None)


def check_supported(checkpoint: Checkpoint) -> None:
    """Refuse what the engines could only approximate."""
    config, is_gemma = checkpoint.config, checkpoint.family.is_gemma
    rope, activation = _rope(config), config.hidden_activation if is_gemma else config.hidden_act
    scalings = ("default", "linear", "llama3")
    problem = _gemma_problem(config, checkpoint.family) if is_gemma else None
    if activation != ("gelu_pytorch_tanh" if is_gemma else "silu"):
        problem = f"the activation {activation!r}"
    elif rope["rope_type"] not in scalings[: 3 if checkpoint.family.architecture == "llama" else 2]:
        problem = f"RoPE scaling of type {rope['rope_type']!r}"
    elif rope.get("partial_rotary_factor", 1) != 1:
        problem = "RoPE on part of each head"
    elif any(
        bool(rotates) != checkpoint.family.rotates(block)
        for block, rotates in enumerate(getattr(config, "no_rope_layers", []))
    ):
        problem = "its own choice of blocks without RoPE"
    elif checkpoint.family.unrotated_every and (config.attention_bias or config.mlp_bias):
        problem = "biases"
    elif checkpoint.family.normalises_heads and config.attention_bias:
        problem = "attention biases beside normalised heads"
    if problem:
        raise UserError(f"{checkpoint.name} uses {problem}, which the engines cannot run exactly.")


def write_settings(writer: GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(float(_rope(config)["rope_theta"]))
    if _rope(config)["rope_type"] == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(float(_rope(config)["factor"]))
    if SLIDING in config.rope_parameters and SLIDING in config.layer_types:
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern([kind == SLIDING for kind in config.layer_types])
        writer.add_rope_freq_base_swa(float(config.rope_parameters[SLIDING]["rope_theta"]))


def plan_tensors(checkpoint: Checkpoint, inputs: LayerInputs | None) -> list[LazyTensor]:
    planned = []
    for name, shape in checkpoint.shapes.items():
        is_head = name == (EMBEDDING if checkpoint.tied else HEAD)
        gram = partial(inputs.gram, name) if inputs and name not in _OUTSIDE_BLOCKS else None
        stored, load = gguf_name(name, checkpoint.family), partial(_load, checkpoint, name)
        planned.append(LazyTensor(stored, shape, load, is_head, gram=gram))
    if _rope(checkpoint.config)["rope_type"] == "llama3":
        shape = (_head_size(checkpoint.config) // 2,)
        planned.append(LazyTensor("rope_freqs.weight", shape, partial(_rope_divisors, checkpoint)))
    return planned


def gguf_name(name: str, family: Family) -> str:
    if name in _OUTSIDE_BLOCKS:
        return _OUTSIDE_BLOCKS[name]
    index, _, rest = name.removeprefix("model.layers.").partition(".")
    module, _, part = rest.rpartition(".")
    return f"blk.{index}.{(LINEARS | family.norms)[module]}.{part}"


def _load(checkpoint: Checkpoint, name: str) -> NDArray[np.float32]:
    return as_in_gguf(checkpoint, name, checkpoint.weights[name]).numpy()


def as_in_gguf(checkpoint: Checkpoint, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor as llama.cpp expects it, with its rows in the order of its RoPE."""
    module, _, part = name.rpartition(".")
    if checkpoint.family.is_gemma and module.endswith("norm"):  # Its checkpoints store gain − 1.
        return tensor + 1
    # The reordering is of a layer's outputs, so a right factor has no part in it.
    rotated = module.endswith(("q_proj", "k_proj")) and part != "right"
    if rotated and checkpoint.family.rotates_pairs:
        halves = tensor.unflatten(0, (-1, 2, _head_size(checkpoint.config) // 2))
        tensor = halves.transpose(1, 2).reshape(tensor.shape)
    return tensor.contiguous()


def _rope_divisors(checkpoint: Checkpoint) -> NDArray[np.float32]:
    """Return the factor by which Llama 3's scaling slows each frequency in transformers."""
    size = _head_size(checkpoint.config)
    plain = checkpoint.config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 2) / size)
    return (plain / checkpoint.rotary().inv_freq).numpy()
