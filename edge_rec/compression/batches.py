"""Calibration samples packed so that a token after the same prefix is computed once.

A batch's hidden states are (rows, width), with one row for each distinct prefix of its samples. So
the prompt's opening is read once a batch, and there is no padding outside attention.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from edge_rec.distill.examples import IGNORED, Example

BATCH_TOKENS = 512
PACKED_ATTENTION = "edge_rec_packed"
"""The name of `_attend` among transformers' attention implementations."""


class Batch(NamedTuple):
    samples: list[Example]
    tokens: Tensor
    counts: Tensor
    """(rows,): how many of the samples share each row."""
    grid: Tensor
    """(samples, length): the row of each sample's tokens, padded on the right."""
    cells: Tensor
    """(rows,): an index of each row in the flattened grid."""
    scored: Tensor
    """The rows from which the labelled tokens are predicted, sample by sample."""
    position_embeddings: Any


def packed_batches(
    samples: list[Example], rotary: Callable[..., Any], device: torch.device, *, whole: bool
) -> list[Batch]:
    """Unless `whole`, samples end at their last scored token. No score depends on the rest."""

    def length(sample: Example) -> int:
        return len(sample.tokens) if whole else max(_scored(sample), default=0) + 1

    groups: list[list[Example]] = [[]]
    for sample in sorted(samples, key=length):
        if groups[-1] and (len(groups[-1]) + 1) * length(sample) > BATCH_TOKENS:
            groups.append([])
        groups[-1].append(sample)
    return [_packed(group, [*map(length, group)], rotary, device) for group in groups]


def _scored(sample: Example) -> list[int]:
    return [place for place, label in enumerate(sample.labels[1:]) if label != IGNORED]


def _packed(
    samples: list[Example], lengths: list[int], rotary: Callable[..., Any], device: torch.device
) -> Batch:
    rows: dict[tuple[int, int], int] = {}
    grid = np.full((len(samples), max(lengths)), -1)
    for number, sample in enumerate(samples):
        row = -1
        for place, token in enumerate(sample.tokens[: lengths[number]]):
            grid[number, place] = row = rows.setdefault((row, token), len(rows))
    found, cells, counts = np.unique(grid, return_index=True, return_counts=True)
    cells, counts = cells[found >= 0], counts[found >= 0].astype(np.float32)
    scored = np.concatenate([grid[number, _scored(each)] for number, each in enumerate(samples)])
    arrays = [token for _, token in rows], counts, grid.clip(0), cells, scored
    tokens, weights, *indices = (torch.tensor(array).to(device) for array in arrays)
    positions = rotary(weights, torch.tensor(cells % max(lengths))[None].to(device))
    return Batch._make([samples, tokens, weights, *indices, positions])


def _attend(
    _: nn.Module,
    *given: Tensor,
    batch: Batch,
    scaling: float,
    sliding_window: int | None = None,
    **__: object,
) -> tuple[Tensor, None]:
    """Return causal attention within each sample, from (1, heads, rows, size) q, k and v."""
    by_row = (heads[0].transpose(0, 1) for heads in given[:3])
    query, key, value = (
        heads.index_select(0, batch.grid.flatten()).unflatten(0, batch.grid.shape).transpose(1, 2)
        for heads in by_row
    )
    length, mask = batch.grid.shape[1], None
    if sliding_window and sliding_window < length:
        mask = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - sliding_window)
    found = functional.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=mask is None, scale=scaling, enable_gqa=True
    )
    return found.transpose(1, 2).flatten(0, 1).index_select(0, batch.cells)[None], None


AttentionInterface.register(PACKED_ATTENTION, _attend)


def sample_rows(sizes: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return `count` rows, drawn in proportion to `sizes`, and weights that keep sums unbiased.

    This is priority sampling (Duffield, Lund and Thorup, 2007). A large row is always drawn.
    """
    noise = 1 - torch.rand(len(sizes), generator=generator).to(sizes)
    if count >= len(sizes):
        return torch.arange(len(sizes)).to(sizes.device), torch.ones_like(sizes)
    priorities, rows = (sizes / noise).topk(count + 1)
    return rows[:-1], (priorities[-1] / sizes[rows[:-1]].clamp(min=1e-30)).clamp(min=1)
