"""Which type each tensor is stored in. The mixes are llama.cpp's."""

import re
from typing import NamedTuple

from gguf import LlamaFileType

from edge_rec.conversion.options import ConvertOptions, Quant
from edge_rec.conversion.quantize.ggml_types import GgmlType, block_length
from edge_rec.conversion.write.contents import LazyTensor

TABLES = ("token_embd.weight", "output.weight")
_FILE_TYPES = {kind.name.lower().partition("_")[2]: int(kind) for kind in LlamaFileType}
_FILE_TYPES["q2_0"] = 41

_FALLBACKS = {
    GgmlType.Q2_0: GgmlType.Q4_0,
    GgmlType.Q2_K: GgmlType.Q4_0,
    GgmlType.Q3_K: GgmlType.Q4_0,
    GgmlType.Q4_K: GgmlType.Q5_0,
    GgmlType.Q5_K: GgmlType.Q5_1,
    GgmlType.Q6_K: GgmlType.Q8_0,
}
_IN_BLOCK = re.compile(r"blk\.(\d+)\.(\w+?)(_exps|_shexp)?\.")


class _ModelShape(NamedTuple):
    blocks: int
    queries_a_key: int


def file_type(quant: Quant) -> int:
    return _FILE_TYPES[quant]


def name_of(stored_type: int) -> str:
    return {kind: name for name, kind in _FILE_TYPES.items()}.get(stored_type) or "unknown"


def base_type(quant: Quant) -> GgmlType:
    return GgmlType[quant.upper().removesuffix("_M")]


def _wanted_type(quant: Quant, name: str, model: _ModelShape, *, is_head: bool) -> GgmlType:
    """Return a matrix's type. The head's rounding goes into every score, so it gets more bits."""
    base = base_type(quant)
    if base in (GgmlType.F32, GgmlType.F16, GgmlType.BF16, GgmlType.Q8_0):
        return base
    if is_head:  # q8_0 where llama.cpp has q6_k: it fits the same widths as q4_0, and is faster.
        return GgmlType.Q8_0 if quant in ("q4_0", "q2_0") else GgmlType.Q6_K
    if name in ("token_embd.left", "output.right"):  # Small, and in the way of every token.
        return GgmlType.Q8_0
    place = _IN_BLOCK.match(name)
    return (_finer(quant, place[2], int(place[1]), model) if place else None) or base


def _finer(quant: Quant, layer: str, block: int, model: _ModelShape) -> GgmlType | None:
    """Return the type of a layer that the mix treats better than the rest."""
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


def wanted_types(tensors: list[LazyTensor], options: ConvertOptions) -> dict[str, GgmlType]:
    """Return the type of each matrix to be rounded, whether or not its rows fit that type."""
    blocks = len({t.name.split(".")[1] for t in tensors if t.name.startswith("blk.")})
    outputs = {t.name.replace(".left", ".weight"): t.shape[0] for t in tensors}
    queries, keys = (outputs.get(f"blk.0.attn_{part}.weight", 1) for part in "qk")
    model = _ModelShape(blocks, queries // keys)
    return {
        tensor.name: base_type(options.table_quant)
        if options.table_quant and tensor.name in TABLES
        else _wanted_type(options.quant, tensor.name, model, is_head=tensor.is_head)
        for tensor in tensors
        if tensor.as_is is None and len(tensor.shape) > 1
    }


def stored_types(tensors: list[LazyTensor], options: ConvertOptions) -> dict[str, int]:
    wanted = wanted_types(tensors, options)
    return {
        t.name: fitting_type(wanted[t.name], t.shape)
        if t.name in wanted
        else t.as_is or GgmlType.F32
        for t in tensors
    }


def fitting_type(wanted: GgmlType, shape: tuple[int, ...]) -> GgmlType:
    """Return `wanted`, or the next finer type whose blocks make up a whole row."""
    if shape[-1] % block_length(wanted):
        return fitting_type(_FALLBACKS.get(wanted, GgmlType.F16), shape)
    return wanted
