"""The teacher of a small model: the ranker's probabilities, raised by the history's pairs."""

import random
from collections.abc import Sequence

import torch
from numpy.random import Generator
from scipy import sparse
from torch import Tensor

from edge_rec.distill.examples import Example
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.teachers.item_teacher import ItemTeacher
from edge_rec.distill.teachers.ranker.model import Ranker
from edge_rec.distill.teachers.ranker.pairs import pair_shares
from edge_rec.distill.teachers.ranker.sampled_softmax import Batch
from edge_rec.prompts.catalog import Ints
from edge_rec.prompts.prompter import Prompter

_PAIRS = 1.2
"""The weight of the last item's pairs, where the ranker has 1."""
_FADING = 0.7
"""That weight is multiplied by this with each step back in the history."""


class RankerTeacher(ItemTeacher):
    equal_levels = True

    def __init__(
        self, student: Prompter, ranker: Ranker, opening: list[int], sequences: list[list[int]]
    ) -> None:
        """`opening` starts the ranker's prompts, and `sequences` are the training part."""
        super().__init__(student)
        self._opening = opening
        self.ranker = ranker.eval().requires_grad_(False)
        self.table = ranker.table()
        token = ranker.softmax.item_tokens.tolist()
        self._pairs = pair_shares([[token[i] for i in s] for s in sequences], len(self.table))

    def item_probabilities(self, histories: Sequence[Sequence[int]]) -> Tensor:
        tokens = self.ranker.softmax.item_tokens
        prompts = [self._opening + tokens[[*history, 0]].tolist() for history in histories]
        return self.probabilities(self.batch([Example(p, p) for p in prompts], None))[:, tokens]

    def copies(self, job: TrainingJob) -> int:
        """Return how many versions of each sequence a student's epoch holds."""
        return 1

    def student_epoch(self, job: TrainingJob, rng: random.Random) -> list[Example]:
        return job.shuffled_epoch(rng)

    def batch(self, examples: list[Example], rng: Generator | None) -> Batch:
        """Return a batch whose sampled tokens hold every item that pairs with one of its own."""
        if rng is None:
            return self.ranker.softmax.batch(examples, None)
        tokens = list({token for example in examples for token in example.tokens})
        paired = torch.from_numpy(self._related_to(tokens)).long()
        return self.ranker.softmax.batch_with(examples, rng, paired)

    def _related_to(self, tokens: list[int]) -> Ints:
        return self._pairs[tokens].indices

    @torch.no_grad()
    def probabilities(self, batch: Batch) -> Tensor:
        """Return a probability for each of the batch's rows and ids."""
        probabilities = self._add_related(self._ranked(batch), batch, _PAIRS, self._pairs)
        probabilities = self.ranker.mask_seen(probabilities, batch, 0.0)
        return probabilities.div_(probabilities.sum(1, keepdim=True))

    def _ranked(self, batch: Batch) -> Tensor:
        rows = self.table if len(batch.ids) == len(self.table) else self.table[batch.ids]
        return self.ranker.mask_seen(self.ranker.logits(batch, rows), batch).softmax(1)

    def _ages(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return which places of `batch.seen` hold an item, and how many items follow each."""
        held = self.ranker.softmax.is_item[batch.ids[batch.seen]]
        held &= batch.item_labels[batch.counted, None]
        return held, held.sum(1, keepdim=True) - held.cumsum(1)

    def _add_related(
        self, scores: Tensor, batch: Batch, weight: float, related: sparse.csr_array
    ) -> Tensor:
        """Add to each row of `scores` the `related` rows of its history's items."""
        (held, ages), history = self._ages(batch), batch.ids[batch.seen]
        parts = weight * _FADING ** ages[held], held.nonzero()[:, 0], history[held]
        faded, row, token = (part.cpu().numpy() for part in parts)
        weights = sparse.csr_array((faded, (row, token)), (len(history), len(self.table)))
        raised = (weights @ related).tocoo()
        rows, tokens, shares = (
            torch.from_numpy(part).to(scores.device) for part in (*raised.coords, raised.data)
        )
        scores[rows, torch.searchsorted(batch.ids, tokens)] += shares
        return scores
