"""Factoring the embedding and the head, which are most of a small recommender's bytes."""

import math

import numpy as np
import torch
from torch import Tensor

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.tensor_cache import Tensors
from edge_rec.checkpoint.weights import EMBEDDING, HEAD
from edge_rec.compress.calibration import Activations
from edge_rec.compress.lowrank import balance, truncate, whitening
from edge_rec.core.errors import UserError
from edge_rec.prompts.prompter import Prompter

_UNUSED_WEIGHT = 0.1
"""Of the mean. A token that the catalogue never uses still takes part in every softmax."""


def table_rank(checkpoint: Checkpoint, keep: float, multiple: int) -> int:
    rows, width = checkpoint.shapes[EMBEDDING]
    tables = 1 if checkpoint.tied else 2
    share_a_rank = (tables * rows + 2 * width) / (tables * rows * width)
    if not (rank := int(keep / share_a_rank) // multiple * multiple):
        raise UserError(
            f"--keep-tables {keep} cannot be met: at rank {multiple}, the tables still keep "
            f"{math.ceil(1000 * multiple * share_a_rank) / 1000} of their parameters."
        )
    return rank


def factor_tables(
    checkpoint: Checkpoint, prompter: Prompter, last: Activations, rank: int
) -> Tensors:
    """Their tensors. `last` has passed the last block. A tied head shares the long factor."""
    weights = _token_weights(prompter, checkpoint.shapes[EMBEDDING][0])
    rows, basis = _factored(checkpoint.weights[EMBEDDING], weights, None, rank)
    tensors = {EMBEDDING: rows, "model.embed_tokens.left": basis.T.clone()}
    if not checkpoint.tied:
        x = checkpoint.final_norm()(last.before_items()).double()
        s = whitening(x.T @ x / len(x))
        tensors[HEAD], basis = _factored(checkpoint.weights[HEAD], weights, s, rank)
    return tensors | {"lm_head.right": basis}


def _factored(table: Tensor, weights: Tensor, s: Tensor | None, rank: int) -> tuple[Tensor, Tensor]:
    """(vocabulary, r) and (r, width), whose error counts for each row by its weight."""
    left, right = truncate(table.double() * weights, s, rank)
    left, right = balance(left / weights, right, s)
    return left.float(), right.float()


def _token_weights(prompter: Prompter, vocabulary: int) -> Tensor:
    """(vocabulary, 1). They grow slowly with a token's count, so that rare items stay apart."""
    paths, popularity = prompter.catalog.paths, prompter.catalog.popularity + 1
    counts = np.bincount(paths.tokens, popularity.repeat(paths.lengths), vocabulary)
    pieces = prompter.pieces
    counts[[*pieces.opening, *pieces.separator, *pieces.closing]] = counts.max()
    return torch.from_numpy((counts + _UNUSED_WEIGHT * counts.mean()) ** 0.25)[:, None]
