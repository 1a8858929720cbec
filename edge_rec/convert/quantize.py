"""Which type each tensor is stored in, and the rounding to it."""

import math
import re
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType
from numpy.typing import NDArray

from edge_rec.convert.options import Quant
from edge_rec.core.errors import UserError
from edge_rec.runtime.native import ggml

Kind = GGMLQuantizationType

FILE_TYPES: dict[Quant, LlamaFileType] = {
    "f32": LlamaFileType.ALL_F32,
    "f16": LlamaFileType.MOSTLY_F16,
    "q8_0": LlamaFileType.MOSTLY_Q8_0,
    "q4_0": LlamaFileType.MOSTLY_Q4_0,
    "q4_k_m": LlamaFileType.MOSTLY_Q4_K_M,
}
_FALLBACKS = {Kind.Q4_K: Kind.Q5_0, Kind.Q6_K: Kind.Q8_0}
_SENSITIVE = re.compile(r"blk\.(\d+)\.(attn_v|ffn_down)\.")


def wanted_type(quant: Quant, name: str, *, is_head: bool, blocks: int) -> Kind:
    """A matrix's type. The head's rounding goes straight into every score, so it gets more bits."""
    if quant != "q4_k_m":
        return Kind.Q8_0 if is_head and quant == "q4_0" else GGMLQuantizationType[quant.upper()]
    if sensitive := _SENSITIVE.match(name):
        # llama.cpp's mix: the first and last eighth of the blocks, and every third between.
        block, eighth = int(sensitive[1]), blocks // 8
        if not eighth <= block < 7 * blocks // 8 or (block - eighth) % 3 == 2:
            return Kind.Q6_K
    return Kind.Q6_K if is_head else Kind.Q4_K


def fitting_type(wanted: Kind, shape: tuple[int, ...]) -> Kind:
    """`wanted`, or the next finer type whose blocks make up a whole row."""
    block, _ = GGML_QUANT_SIZES[wanted]
    return fitting_type(_FALLBACKS.get(wanted, Kind.F16), shape) if shape[-1] % block else wanted


def stored_bytes(kind: Kind, shape: tuple[int, ...]) -> int:
    block, size = GGML_QUANT_SIZES[kind]
    return math.prod(shape) // block * size


def quantize(name: str, values: NDArray[np.float32], kind: Kind) -> NDArray[Any]:
    if kind == Kind.F32:
        return values
    if not max(values.max(), -values.min()) <= np.finfo(np.float16).max:
        raise UserError(f"{name} holds values too large for {kind.name.lower()}. Use --quant f32.")
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
    rounded = np.empty(stored_bytes(kind, values.shape), np.uint8)
    ggml().quantize_chunk(kind, rows.ctypes.data, rounded.ctypes.data, 0, *rows.shape, None)
    return rounded
