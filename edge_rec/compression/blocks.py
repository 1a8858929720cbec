"""Running one decoder block in parts, and reading and replacing its linear layers."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from edge_rec.checkpoint.device import as_float64
from edge_rec.checkpoint.factored import FactoredLinear
from edge_rec.compression.batches import PACKED_ATTENTION, Batch
from edge_rec.core.families import LINEAR_GROUPS


class Sublayer(NamedTuple):
    """Attention or the feed-forward network, which is h + after(last(mix(before(h))))."""

    block: Any
    before: nn.Module
    first: list[str]
    """The names of the linear layers that read `before`'s output."""
    last: str
    after: nn.Module

    def mix(self, inputs: Tensor, batch: Batch) -> Tensor:
        """Return the last layer's inputs, from those of the first layers."""
        last = self.block.get_submodule(self.last)
        self.block.set_submodule(self.last, nn.Identity())
        if self.last.startswith("mlp"):
            mixed = self.block.mlp(inputs)
        else:
            given = {"position_embeddings": batch.position_embeddings, "attention_mask": None}
            mixed = self.block.self_attn(hidden_states=inputs[None], batch=batch, **given)[0][0]
        self.block.set_submodule(self.last, last)
        return mixed

    def project(self, mixed: Tensor) -> Tensor:
        return self.block.get_submodule(self.last)(mixed)


def sublayers(block: Any) -> tuple[Sublayer, Sublayer]:
    block.self_attn.config._attn_implementation = PACKED_ATTENTION
    qkv, [output], gate_and_up, [down] = map(list, LINEAR_GROUPS)
    after_attention, before_mlp = nn.Identity(), block.post_attention_layernorm
    if after_mlp := getattr(block, "post_feedforward_layernorm", None):  # Gemma has four norms.
        after_attention, before_mlp = before_mlp, block.pre_feedforward_layernorm
    return (
        Sublayer(block, block.input_layernorm, qkv, output, after_attention),
        Sublayer(block, before_mlp, gate_and_up, down, after_mlp or nn.Identity()),
    )


def block_outputs(
    block: nn.Module, hidden: Tensor, batch: Batch, rows: Tensor | slice = slice(None)
) -> Tensor:
    """Return the block's outputs at some `rows`. The others are only attended to."""
    attention, mlp = sublayers(block)
    heads = attention.mix(attention.before(hidden), batch)
    hidden = hidden[rows] + attention.after(attention.project(heads[rows]))
    return hidden + mlp.after(mlp.project(mlp.mix(mlp.before(hidden), batch)))


def weight_of(block: nn.Module, name: str) -> Tensor:
    return as_float64(block.get_parameter(f"{name}.weight"))


def set_factors(block: nn.Module, name: str, left: Tensor, right: Tensor) -> None:
    layer: Any = block.get_submodule(name)
    left, right = (factor.to(layer.weight).contiguous() for factor in (left, right))
    block.set_submodule(name, FactoredLinear(left, right, layer.bias))


def set_weight(block: nn.Module, name: str, weight: Tensor) -> None:
    layer: Any = block.get_submodule(name)
    layer.weight = nn.Parameter(weight.to(layer.weight).contiguous())
