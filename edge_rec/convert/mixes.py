"""Which type each tensor is stored in. The mixes are llama.cpp's."""

import math
import re
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType

from edge_rec.convert.options import Quant

Kind = GGMLQuantizationType

_FALLBACKS = {
    Kind.Q2_K: Kind.Q4_0,
    Kind.Q3_K: Kind.Q4_0,
    Kind.Q4_K: Kind.Q5_0,
    Kind.Q5_K: Kind.Q5_1,
    Kind.Q6_K: Kind.Q8_0,
}
_IN_BLOCK = re.compile(r"blk\.(\d+)\.(\w+?)(_exps|_shexp)?\.")


class Model(NamedTuple):
    """What a mix needs to know of one."""

    blocks: int
    queries_a_key: int


def file_type(quant: Quant) -> LlamaFileType:
    name = f"MOSTLY_{quant.upper()}"
    return LlamaFileType.ALL_F32 if quant == "f32" else getattr(LlamaFileType, name)


def wanted_type(quant: Quant, name: str, model: Model, *, is_head: bool) -> Kind:
    """A matrix's type. The head's rounding goes straight into every score, so it gets more bits."""
    base: Kind = getattr(Kind, quant.upper().removesuffix("_M"))
    if base in (Kind.F32, Kind.F16, Kind.Q8_0):
        return base
    if is_head:  # q8_0 where llama.cpp has q6_k: it fits the same widths as q4_0, and is faster.
        return Kind.Q8_0 if quant == "q4_0" else Kind.Q6_K
    if name in ("token_embd.left", "output.right"):  # Small, and in the way of every token.
        return Kind.Q8_0
    place = _IN_BLOCK.match(name)
    return (_finer(quant, place[2], int(place[1]), model) if place else None) or base


def _finer(quant: Quant, layer: str, block: int, model: Model) -> Kind | None:
    """The type of a layer that the mix treats better than the rest."""
    eighth, grouped = model.blocks // 8, model.queries_a_key >= 4
    favoured = not eighth <= block < 7 * model.blocks // 8 or (block - eighth) % 3 == 2
    match quant, layer.replace("attn_qkv", "attn_v"):
        case "q5_k_m" | "q4_k_m", "attn_v" | "ffn_down" if favoured:
            return Kind.Q6_K
        case "iq4_nl", "attn_v" if grouped:
            return Kind.Q5_K
        case "iq4_nl", "ffn_down" if block < eighth:
            return Kind.Q5_K
        case "q3_k_m", "attn_v":
            return Kind.Q5_K if block < 2 else Kind.Q4_K
        case "q3_k_m", "ffn_down" if block < model.blocks // 16:
            return Kind.Q5_K
        case "q3_k_m", "ffn_down" | "attn_output":
            return Kind.Q4_K
        case "q2_k", "attn_v" if grouped:
            return Kind.Q4_K
        case "q2_k", "attn_v" | "ffn_down" | "attn_output":
            return Kind.Q3_K
    return None


def fitting_type(wanted: Kind, shape: tuple[int, ...]) -> Kind:
    """`wanted`, or the next finer type whose blocks make up a whole row."""
    block, _ = GGML_QUANT_SIZES[wanted]
    return fitting_type(_FALLBACKS.get(wanted, Kind.F16), shape) if shape[-1] % block else wanted


def stored_bytes(kind: Kind, shape: tuple[int, ...]) -> int:
    block, size = GGML_QUANT_SIZES[kind]
    return math.prod(shape) // block * size
