"""The types in which a weight is its block's f16 scale times a whole number, its level."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_rec.conversion.quantize.ggml_types import GgmlType

Floats = NDArray[np.float32]

_PEAK_FACTORS = (1.1, 1.0, 0.9, 0.8, 0.65, 0.5, -1.0, -0.8, -0.65, -0.5)
"""The scales that are tried, relative to the one that gives the largest weight the widest level."""
_BLOCKS_AT_ONCE = 4096
_SHIFTS = np.array([0, 2, 4, 6], np.uint8)


class Levels(NamedTuple):
    block: int
    lowest: int
    highest: int


LEVELS = {
    GgmlType.Q8_0: Levels(32, -127, 127),
    GgmlType.Q4_0: Levels(32, -8, 7),
    GgmlType.Q2_0: Levels(64, -1, 2),
}


def best_scales(kind: GgmlType, blocks: Floats) -> Floats:
    """Return (blocks, 1): each block's scale of least squared error among a few.

    ggml's own q2_0 is made for ternary models. It leaves a level unused, and most weights at 0.
    """
    parts = np.split(blocks, range(_BLOCKS_AT_ONCE, len(blocks), _BLOCKS_AT_ONCE))
    return np.concatenate([_best_scales(kind, part) for part in parts])


def _best_scales(kind: GgmlType, blocks: Floats) -> Floats:
    peaks = np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1)
    widest = max(LEVELS[kind][1:], key=abs)
    best, explained = np.zeros_like(peaks), np.zeros_like(peaks)
    for factor in (1.0,) if kind == GgmlType.Q8_0 else _PEAK_FACTORS:
        levels = nearest_levels(kind, blocks, peaks * (factor / widest))
        overlap = np.vecdot(blocks, levels)[:, None]
        fitted = overlap / np.vecdot(levels, levels)[:, None].clip(1)
        best = np.where(fitted * overlap > explained, fitted, best)
        explained = np.maximum(explained, fitted * overlap)
    return best.astype(np.float16).astype(np.float32)


def nearest_levels(kind: GgmlType, blocks: Floats, scales: Floats) -> Floats:
    steps = np.divide(1, scales, out=np.zeros_like(scales), where=abs(scales) > 1e-30)
    return np.rint(blocks * steps).clip(*LEVELS[kind][1:])


def pack(kind: GgmlType, scales: Floats, levels: Floats) -> NDArray[np.uint8]:
    """Return ggml's bytes of (blocks, 1) scales and (blocks, block) levels, a block a row."""
    if kind == GgmlType.Q8_0:
        stored = levels.astype(np.int8).view(np.uint8)
    elif kind == GgmlType.Q4_0:
        first, second = np.split((levels + 8).astype(np.uint8), 2, axis=1)
        stored = (first | second << 4).astype(np.uint8)
    else:
        fours = (levels + 1).astype(np.uint8).reshape(len(levels), -1, 4)
        stored = np.bitwise_or.reduce(fours << _SHIFTS, axis=2)
    return np.hstack([scales.astype(np.float16, order="C").view(np.uint8), stored])


def unpack_q2_0(stored: NDArray[np.uint8]) -> Floats:
    """Return the (blocks, 64) weights."""
    blocks = stored.reshape(-1, 18)
    levels = (blocks[:, 2:, None] >> _SHIFTS & 3).reshape(len(blocks), -1)
    return (levels.astype(np.float32) - 1) * blocks[:, :2].copy().view(np.float16)
