"""Factoring the embedding and the head, which are most of a small recommender's bytes."""

import math

import numpy as np
import torch
from torch import Tensor

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.tensor_cache import Tensors
from edge_rec.checkpoint.weights import EMBEDDING, HEAD
from edge_rec.compression.calibration import Activations
from edge_rec.compression.lowrank import damped, decompose, truncate
from edge_rec.core.errors import UserError
from edge_rec.prompts.prompter import Prompter

_UNUSED_WEIGHT = 0.1
"""An unused token has this share of the mean count, since it is part of every softmax."""
_MOST_FOR_UNUSED = 0.01
"""All unused tokens together get at most this share of the error. An LLM has many."""


def share_of_a_rank(checkpoint: Checkpoint) -> float:
    """Return the share of the tables' parameters that each rank of their factors keeps."""
    rows, width = checkpoint.shapes[EMBEDDING]
    tables = 1 if checkpoint.tied else 2
    return (tables * rows + 2 * width) / (tables * rows * width)


def table_rank(checkpoint: Checkpoint, keep: float, multiple: int) -> int:
    share_a_rank = share_of_a_rank(checkpoint)
    if not (rank := int(keep / share_a_rank) // multiple * multiple):
        raise UserError(
            f"--keep-tables {keep} cannot be met: at rank {multiple}, the tables still keep "
            f"{math.ceil(1000 * multiple * share_a_rank) / 1000} of their parameters."
        )
    return rank


def factor_tables(
    checkpoint: Checkpoint, prompter: Prompter, last: Activations, rank: int
) -> Tensors:
    """Return the factored tables. `last` has passed the last block."""
    weights = _token_weights(prompter, checkpoint.shapes[EMBEDDING][0])
    rows, basis = _factored(checkpoint.weights[EMBEDDING], weights, None, rank)
    tensors = {EMBEDDING: rows, "model.embed_tokens.left": basis.T.clone()}
    if not checkpoint.tied:
        x = checkpoint.final_norm()(last.before_items()).cpu().double()
        gram = damped(x.T @ x / len(x))
        tensors[HEAD], basis = _factored(checkpoint.weights[HEAD], weights, gram, rank)
    return tensors | {"lm_head.right": basis}


def _factored(
    table: Tensor, weights: Tensor, gram: Tensor | None, rank: int
) -> tuple[Tensor, Tensor]:
    """Return factors (vocabulary, r) and (r, width), with each row's error weighted."""
    weighted = table.double() * weights
    left, right = truncate(weighted, decompose(weighted, gram), rank)
    return (left / weights).float(), right.float()


def _token_weights(prompter: Prompter, vocabulary: int) -> Tensor:
    """Return (vocabulary, 1) weights. They grow slowly with the count, to keep rare items apart."""
    paths, popularity = prompter.catalog.paths, prompter.catalog.popularity + 1
    counts = np.bincount(paths.tokens, popularity.repeat(paths.lengths), vocabulary)
    pieces = prompter.pieces
    counts[[*pieces.opening, *pieces.separator, *pieces.closing]] = counts.max()
    squares, unused = (counts + _UNUSED_WEIGHT * counts.mean()) ** 0.5, np.ones(vocabulary, bool)
    unused[prompter.used_tokens] = False
    squares[unused] *= min(1, _MOST_FOR_UNUSED * squares.sum() / squares[unused].sum().clip(1e-9))
    return torch.from_numpy(squares**0.5)[:, None]
