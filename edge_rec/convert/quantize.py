"""Which type each tensor is stored in, and the rounding to it."""

from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType, quants
from numpy.typing import NDArray

from edge_rec.convert.options import Quant
from edge_rec.core.errors import UserError

FILE_TYPES: dict[Quant, LlamaFileType] = {
    "f32": LlamaFileType.ALL_F32,
    "f16": LlamaFileType.MOSTLY_F16,
    "q8_0": LlamaFileType.MOSTLY_Q8_0,
    "q4_0": LlamaFileType.MOSTLY_Q4_0,
}
_ROWS_AT_ONCE = 1024


def wanted_type(quant: Quant, shape: tuple[int, ...], *, is_head: bool) -> GGMLQuantizationType:
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    # The head's rounding goes straight into every score, so llama.cpp spares it 4 bits too.
    return GGMLQuantizationType["Q8_0" if is_head and quant == "q4_0" else quant.upper()]


def fitting_type(wanted: GGMLQuantizationType, shape: tuple[int, ...]) -> GGMLQuantizationType:
    """`wanted`, or f16 where a row is not a whole number of its blocks."""
    block, _ = GGML_QUANT_SIZES[wanted]
    return GGMLQuantizationType.F16 if shape[-1] % block else wanted


def stored_bytes(kind: GGMLQuantizationType, shape: tuple[int, ...]) -> int:
    block, size = GGML_QUANT_SIZES[kind]
    return int(np.prod(shape)) // block * size


def quantize(name: str, values: NDArray[np.float32], kind: GGMLQuantizationType) -> NDArray[Any]:
    if kind == GGMLQuantizationType.F32:
        return values
    if max(values.max(), -values.min()) > np.finfo(np.float16).max:
        raise UserError(f"{name} holds values too large for {kind.name.lower()}. Use --quant f32.")
    starts = range(0, len(values), _ROWS_AT_ONCE)
    return np.concatenate([quants.quantize(values[i : i + _ROWS_AT_ONCE], kind) for i in starts])
