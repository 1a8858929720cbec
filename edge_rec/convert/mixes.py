"""Which type each tensor is stored in. The mixes are llama.cpp's."""

import math
import re
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType

from edge_rec.convert.options import Quant

GgmlType = GGMLQuantizationType

_FALLBACKS = {
    GgmlType.Q2_K: GgmlType.Q4_0,
    GgmlType.Q3_K: GgmlType.Q4_0,
    GgmlType.Q4_K: GgmlType.Q5_0,
    GgmlType.Q5_K: GgmlType.Q5_1,
    GgmlType.Q6_K: GgmlType.Q8_0,
}
_IN_BLOCK = re.compile(r"blk\.(\d+)\.(\w+?)(_exps|_shexp)?\.")


class ModelShape(NamedTuple):
    """What a mix needs to know of one."""

    blocks: int
    queries_a_key: int


def file_type(quant: Quant) -> LlamaFileType:
    name = f"MOSTLY_{quant.upper()}"
    return LlamaFileType.ALL_F32 if quant == "f32" else getattr(LlamaFileType, name)


def name_of(stored_type: int) -> str:
    names = {int(kind): kind.name.lower().partition("_")[2] for kind in LlamaFileType}
    return names.get(stored_type) or "unknown"


def wanted_type(quant: Quant, name: str, model: ModelShape, *, is_head: bool) -> GgmlType:
    """A matrix's type. The head's rounding goes straight into every score, so it gets more bits."""
    base: GgmlType = getattr(GgmlType, quant.upper().removesuffix("_M"))
    if base in (GgmlType.F32, GgmlType.F16, GgmlType.Q8_0):
        return base
    if is_head:  # q8_0 where llama.cpp has q6_k: it fits the same widths as q4_0, and is faster.
        return GgmlType.Q8_0 if quant == "q4_0" else GgmlType.Q6_K
    if name in ("token_embd.left", "output.right"):  # Small, and in the way of every token.
        return GgmlType.Q8_0
    place = _IN_BLOCK.match(name)
    return (_finer(quant, place[2], int(place[1]), model) if place else None) or base


def _finer(quant: Quant, layer: str, block: int, model: ModelShape) -> GgmlType | None:
    """The type of a layer that the mix treats better than the rest."""
    eighth, grouped = model.blocks // 8, model.queries_a_key >= 4
    favoured = not eighth <= block < 7 * model.blocks // 8 or (block - eighth) % 3 == 2
    match quant, layer.replace("attn_qkv", "attn_v"):
        case "q5_k_m" | "q4_k_m", "attn_v" | "ffn_down" if favoured:
            return GgmlType.Q6_K
        case "iq4_nl", "attn_v" if grouped:
            return GgmlType.Q5_K
        case "iq4_nl", "ffn_down" if block < eighth:
            return GgmlType.Q5_K
        case "q3_k_m", "attn_v":
            return GgmlType.Q5_K if block < 2 else GgmlType.Q4_K
        case "q3_k_m", "ffn_down" if block < model.blocks // 16:
            return GgmlType.Q5_K
        case "q3_k_m", "ffn_down" | "attn_output":
            return GgmlType.Q4_K
        case "q2_k", "attn_v" if grouped:
            return GgmlType.Q4_K
        case "q2_k", "attn_v" | "ffn_down" | "attn_output":
            return GgmlType.Q3_K
    return None


def fitting_type(wanted: GgmlType, shape: tuple[int, ...]) -> GgmlType:
    """`wanted`, or the next finer type whose blocks make up a whole row."""
    block, _ = GGML_QUANT_SIZES[wanted]
    return (
        fitting_type(_FALLBACKS.get(wanted, GgmlType.F16), shape) if shape[-1] % block else wanted
    )


def stored_bytes(kind: GgmlType, shape: tuple[int, ...]) -> int:
    block, size = GGML_QUANT_SIZES[kind]
    return math.prod(shape) // block * size
