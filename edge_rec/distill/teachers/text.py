"""The teacher for a catalogue with titles: the ranker, mixed with what `similar` knows.

An item's score is a weighted sum. Unless it is in the history, its terms are the ranker's
probability, and for each item of the history its pairs and both terms of the `similar` baseline.
An item of the history has the ranker's probability and a term for its recency. The weights are
those of the greatest likelihood of the validation targets. The likelihood is mostly about a list's
tail, so the two terms of `similar` are then raised by the factors of the best NDCG@10.
"""

import random
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from edge_rec.distill.examples import Example, batches, sequence_examples
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.teachers.ranker.model import Ranker
from edge_rec.distill.teachers.ranker.sampled_softmax import Batch
from edge_rec.distill.teachers.ranker.teacher import RankerTeacher
from edge_rec.evaluation.baselines.similar import ItemSimilarity
from edge_rec.prompts.catalog import Ints
from edge_rec.prompts.prompter import Prompter

USUAL_WEIGHTS = (1.0, 0.3, 0.01, 0.002, 0.1, 0.01)
"""The weights of the terms, in the order of the module's docstring."""
_NEIGHBOURS = 12
_RECENCY_FADING = 0.3
_FITTING_SHARE, _RIVALS = 0.1, 100
_TITLE_FACTORS, _PAIR_FACTORS = (1, 2, 4, 8, 16), (1, 4, 16, 64)
_POSITIONS_AN_ITEM = 25
"""A student's epoch has about this many at least, or it could not learn each item's neighbours."""
_RANDOM_SHARE = 0.25
"""In the copies that fill such an epoch, this share of the items is drawn at random."""


class TextTeacher(RankerTeacher):
    def __init__(
        self, student: Prompter, ranker: Ranker, job: TrainingJob, similarity: ItemSimilarity
    ) -> None:
        """`job` is the ranker's."""
        super().__init__(student, ranker, job.prompter.pieces.opening, job.sequences)
        self.weights: Sequence[float] = USUAL_WEIGHTS
        self._similarity, self._item_tokens = similarity, ranker.softmax.item_tokens.cpu().numpy()
        self._waiting = {token: item for item, token in enumerate(self._item_tokens.tolist())}
        """An item's neighbours are found when it is first met, so that the time limit holds."""
        self._similar = [sparse.csr_array(self._pairs.shape, dtype=np.float32) for _ in range(2)]

    def fit(self, job: TrainingJob, validation: list[Example]) -> None:
        """Choose the weights, on as many `validation` examples as a tenth of the time allows."""
        budget, parts = job.budget.share(_FITTING_SHARE), []
        for examples in batches(validation, 1024, random.Random(0)):
            batch, units = self.batch(examples, None), np.eye(len(USUAL_WEIGHTS)).tolist()
            terms = torch.stack([self._scores(batch, unit) for unit in units], 2).cpu()
            rows, labels = torch.arange(len(terms)), batch.labels[batch.counted].cpu()
            own, total = terms[rows, labels], terms.sum(1)
            terms[rows, labels] = 0
            best = (terms @ torch.tensor(USUAL_WEIGHTS)).topk(min(_RIVALS, terms.shape[1])).indices
            parts.append((own, total, terms[rows[:, None], best]))
            if budget.seconds_left < 0:
                break
        owns, totals, rivals = map(torch.cat, zip(*parts, strict=True))
        self.weights = _raised_by_ndcg(_likeliest_weights(owns, totals), owns, rivals)

    def copies(self, job: TrainingJob) -> int:
        filling = _POSITIONS_AN_ITEM * len(self._item_tokens) // sum(map(len, job.sequences))
        return max(filling, 1) if job.prompter.longest_path == 1 else 1

    def student_epoch(self, job: TrainingJob, rng: random.Random) -> list[Example]:
        """Return an epoch. That of a small log is filled up with histories that hold any item."""
        items = len(self._item_tokens)
        varied = [
            [rng.randrange(items) if rng.random() < _RANDOM_SHARE else i for i in [*s, s[-1]]]
            for s in job.sequences * (self.copies(job) - 1)
        ]
        return job.shuffled_epoch(rng) + sequence_examples(job.prompter, varied, rng)

    @torch.no_grad()
    def probabilities(self, batch: Batch) -> Tensor:
        scores = self._scores(batch, self.weights)
        return scores.div_(scores.sum(1, keepdim=True))

    @torch.no_grad()
    def _scores(self, batch: Batch, weights: Sequence[float]) -> Tensor:
        of_ranker, of_pairs, of_titles, of_near, of_seen, of_recency = weights
        self._find_neighbours(batch.ids[batch.tokens].unique().tolist())
        ranked, (held, ages) = self._ranked(batch), self._ages(batch)
        seen = of_seen * ranked.gather(1, batch.seen)
        related = of_pairs * self._pairs + of_titles * self._similar[0] + of_near * self._similar[1]
        scores = self._add_related(ranked.mul_(of_ranker), batch, 1, related)
        recency = of_recency * _RECENCY_FADING**ages * held
        return scores.scatter_(1, batch.seen, seen).scatter_add_(1, batch.seen, recency)

    def _related_to(self, tokens: list[int]) -> Ints:
        self._find_neighbours(tokens)
        every = self._pairs, *self._similar
        return np.concatenate([related[tokens].indices for related in every])

    def _find_neighbours(self, tokens: list[int]) -> None:
        if not (items := [self._waiting.pop(token) for token in tokens if token in self._waiting]):
            return
        count = min(_NEIGHBOURS, len(self._item_tokens) - 1)
        for n, term in enumerate((self._similarity.titles, self._similarity.pairs)):
            others, values = [], []
            for item in items:
                (scores := term(item))[item] = 0
                best = (-scores).argpartition(count)[:count]
                best = best[scores[best] > 0]
                others.append(best)
                values.append(scores[best].astype(np.float32))
            rows = self._item_tokens[items].repeat([*map(len, others)])
            places = rows, self._item_tokens[np.concatenate(others)]
            found = sparse.csr_array((np.concatenate(values), places), self._pairs.shape)
            self._similar[n] += found


def _raised_by_ndcg(weights: list[float], owns: Tensor, rivals: Tensor) -> list[float]:
    """`owns` are the targets' terms, and `rivals` those of each one's likeliest other items."""

    def ndcg(tried: Tensor) -> float:
        ranks = 1 + (rivals @ tried >= (owns @ tried)[:, None]).sum(1)
        return ((ranks <= 10) / (1 + ranks).log2()).sum().item()

    factors = ([1, 1, *pair, 1, 1] for pair in product(_TITLE_FACTORS, _PAIR_FACTORS))
    return max((torch.tensor(weights) * torch.tensor(f) for f in factors), key=ndcg).tolist()


def _likeliest_weights(owns: Tensor, totals: Tensor) -> list[float]:
    """Return the w of greatest Σ log(owns·w / totals·w), with a weak pull to the usual weights."""
    usual, owns, totals = torch.tensor(USUAL_WEIGHTS).double(), owns.double(), totals.double()
    change = torch.zeros_like(usual, requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        weights = usual * change.exp()
        likelihoods = (owns @ weights / (totals @ weights)).clamp(min=1e-12)
        (total := 0.2 * change.square().sum() - likelihoods.log().sum()).backward()
        return total.detach()

    optimizer.step(loss)
    return (usual * (change - change[0]).exp()).tolist()
