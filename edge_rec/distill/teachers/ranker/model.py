"""The first stage: which unseen item comes next.

A tied table generalises far better than a separate head, but scores the history's own items
highest. Leaving those out of the softmax lets it be good at the rest.
"""

import random
from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig

from edge_rec.distill.dropout import drop
from edge_rec.distill.examples import Example, sequence_examples
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.objectives.objective import ndcg_error
from edge_rec.distill.teachers.ranker.item_model import ItemModel
from edge_rec.distill.teachers.ranker.sampled_softmax import Batch, SampledSoftmax
from edge_rec.evaluation.baselines.similar import SparseMatrix

_MASKED = -60.0
"""The logit of an item that is masked out."""
_LEVELS = 3
_WORDS, _WORD_WEIGHT = 24, 2.0
_INPUT_DROPOUT, _OUTPUT_DROPOUT = 2.0, 1.5
"""Multiples of the blocks' dropout. Nearly all the parameters are in the table."""
_AHEAD = (1.0, 0.5, 0.3, 0.18)
"""The weights, as answers, of the next item and of those after it."""
_REVERSED = 0.4
"""The share of sequences that is read backwards."""


class Ranker(ItemModel):
    """An item's row is its own vector, plus one for each of its first codes and title words."""

    parts: Tensor
    words: Tensor
    word_weights: Tensor

    def __init__(
        self,
        config: LlamaConfig,
        width: int,
        softmax: SampledSoftmax,
        codes: Sequence[Sequence[str]],
        *,
        dropout: float,
        unseen_only: bool,
        words: SparseMatrix | None = None,
    ) -> None:
        """`codes` are in the catalogue's order, as are the rows of TF-IDF `words`."""
        super().__init__(config, width, softmax)
        self._dropout, self.unseen_only = dropout, unseen_only
        numbers: dict[tuple[int, str] | None, int] = {None: 0}
        levels = (([*enumerate(code)] + [None] * _LEVELS)[:_LEVELS] for code in codes)
        shared = [[numbers.setdefault(part, len(numbers)) for part in parts] for parts in levels]
        parts = torch.zeros(config.vocab_size, _LEVELS, dtype=torch.long)
        parts[softmax.item_tokens] = torch.tensor(shared)
        self.register_buffer("parts", parts, persistent=False)
        self.own = nn.Parameter(config.initializer_range * torch.randn(config.vocab_size, width))
        self.shared = nn.Parameter(config.initializer_range * torch.randn(len(numbers), width))
        self.of_words = None
        if words:
            ids, weights = _word_bags(words, softmax.item_tokens, config.vocab_size)
            self.register_buffer("words", ids, persistent=False)
            self.register_buffer("word_weights", weights, persistent=False)
            self.of_words = nn.Parameter(
                config.initializer_range * torch.randn(int(ids.max()) + 1, width)
            )

    def rows(self, ids: Tensor) -> Tensor:
        shared = functional.embedding_bag(self.parts[ids], self.shared, mode="sum", padding_idx=0)
        if self.of_words is not None:
            shared += functional.embedding_bag(
                self.words[ids],
                self.of_words,
                mode="sum",
                per_sample_weights=self.word_weights[ids],
                padding_idx=0,
            )
        return functional.embedding(ids, self.own) + shared

    def mask_seen(self, scores: Tensor, batch: Batch, least: float = _MASKED) -> Tensor:
        return scores.scatter_(1, batch.seen, least) if self.unseen_only else scores

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        given = self.softmax.batch(batch, rng)
        table = self.rows(given.ids)
        at_input, at_output = (
            min(self._dropout * n, 0.9) for n in (_INPUT_DROPOUT, _OUTPUT_DROPOUT)
        )
        embedded = drop(functional.embedding(given.tokens, table), at_input, rng)
        hidden = drop(self.hidden(embedded, given), at_output, rng)
        logits = self.mask_seen(torch.addmm(given.offsets, hidden, table.T), given)
        labels, weights = answers(given)
        possible = logits.detach().gather(1, labels) != _MASKED  # A rare repeat teaches nothing.
        return -(logits.log_softmax(1).gather(1, labels) * weights * possible).sum(1).mean()

    def validation_loss(self, batch: list[Example]) -> Tensor:
        given = self.softmax.batch(batch, None)
        return ndcg_error(self.mask_seen(self.logits(given), given), given.labels[given.counted])


def _word_bags(words: SparseMatrix, item_tokens: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return each token's first words that another title has too, from 1, and their weights."""
    is_shared = np.bincount(words.columns) > 1
    numbers = is_shared.cumsum()
    ids, weights = np.zeros((size, _WORDS), np.int64), np.zeros((size, _WORDS), np.float32)
    for item, token in enumerate(item_tokens.tolist()):
        columns, values = words.row(item)
        kept = is_shared[columns].nonzero()[0][:_WORDS]
        ids[token, : len(kept)], weights[token, : len(kept)] = numbers[columns[kept]], values[kept]
    return torch.from_numpy(ids), _WORD_WEIGHT * torch.from_numpy(weights)


def answers(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each row's labels from its example, and their weights, which sum to 1."""
    example, position = batch.counted.nonzero(as_tuple=True)
    order = batch.item_labels.cumsum(1)
    gap = order[example] - order[example, position, None]
    items = batch.item_labels[example] & batch.item_labels[example, position, None] & (gap >= 0)
    by_gap = torch.tensor([*_AHEAD, 0], device=gap.device)
    weights = (by_gap[gap.clamp(0, len(_AHEAD))] * items).scatter_(1, position[:, None], 1.0)
    return batch.labels[example], weights / weights.sum(1, keepdim=True)


def bidirectional_epoch(job: TrainingJob, backwards: int, rng: random.Random) -> list[Example]:
    """Return an epoch with some sequences reversed, since co-occurrence has no direction.

    A reversed sequence starts with the token `backwards`, so that the direction is learned too.
    """
    ways: tuple[list[list[int]], list[list[int]]] = [], []
    for items in job.sequences:
        ways[rng.random() < _REVERSED].append(items)
    turned = sequence_examples(job.prompter, [items[::-1] for items in ways[1]], rng)
    marked = [Example([backwards, *example.tokens[1:]], example.labels) for example in turned]
    return sequence_examples(job.prompter, ways[0], rng) + marked
