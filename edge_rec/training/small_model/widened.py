"""The second stage for atomic items: the ranker, widened so that it can learn its teacher's pairs.

Each item gains a short vector, at first small and random. New heads average these vectors over the
history, and the tied head raises the items whose own vector is like that mean. Distillation then
writes the teacher's pairs into them. The repeat term learns alongside, so the model spends nothing
on ranking the history's own items.

The ranker is d wide, and a pair vector has m entries. With r the RMS of the ranker's table, a
vector of unit size has entries of the RMS s = 0.3·r. After the history h, the m new entries of the
state are about

    vector(last item) + 4 · mean over h of vector(i).

The last norm divides by the state's RMS, ρ. So with a norm weight of 2·ρ/(m·s²), two equal vectors
of unit size add 2 to a logit.
"""

import math

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig

from edge_rec.distill.answers import BatchScorer
from edge_rec.distill.examples import Example
from edge_rec.distill.teachers.ranker.item_model import ItemModel
from edge_rec.distill.teachers.ranker.model import Ranker
from edge_rec.distill.teachers.ranker.teacher import RankerTeacher
from edge_rec.scoring.fit import RepeatFit

_SIZE = 0.3
"""A pair vector's entries are this share of the ranker's size, so that the norms hardly notice."""
_HISTORY_WEIGHT = 4.0
"""The history's mean vector has this weight, where the last item's own has 1."""
_GAIN = 2.0
_FIRST_SIZE = 0.5
_STORED = 0.02
"""The size at which a pair vector's entries are stored, which sets how fast they learn."""
_FIRST_TERM, _FIRST_TERM_WITHOUT_REPEATS = -0.5, -20.0


class WidenedRanker(ItemModel):
    @torch.no_grad()
    def __init__(self, config: LlamaConfig, teacher: RankerTeacher, sample: list[Example]) -> None:
        ranker, table = teacher.ranker, teacher.table
        super().__init__(config, config.hidden_size, ranker.softmax)
        self._teacher, self.ranked = teacher, nn.Parameter(table.clone())
        self._d, self._m = table.shape[1], config.hidden_size - table.shape[1]
        table_rms = table.square().mean().sqrt().item()
        # The pair vectors are small, so they lower the RMS of every state by this factor.
        dilution = math.sqrt(self._d / config.hidden_size)

        self._unit = table_rms * _SIZE / _STORED
        self.pairs = nn.Parameter(self._random_vectors())
        self._copy_ranker(ranker, dilution)
        self._write_mean(table_rms * dilution)
        state_rms = _last_size(ranker, sample) * dilution
        self.body.norm.weight[self._d :] = _GAIN * state_rms / (self._m * (table_rms * _SIZE) ** 2)
        first = _FIRST_TERM_WITHOUT_REPEATS if ranker.unseen_only else _FIRST_TERM
        self.scorer = BatchScorer(teacher.answers, RepeatFit.constant(first))

    def _random_vectors(self) -> Tensor:
        """Return (V, m) vectors in random directions. A token that is no item has none."""
        directions = functional.normalize(torch.randn(len(self.ranked), self._m))
        vectors = directions * math.sqrt(self._m) * _STORED * _FIRST_SIZE
        return vectors * self.softmax.is_item[:, None].cpu()

    def _copy_ranker(self, ranker: Ranker, dilution: float) -> None:
        """Each weight's top left corner is the ranker's, so the first d entries compute as it does.

        The new heads keep their random queries and keys of those entries, which attend almost
        evenly, and their values are the pair vectors. All else is 0.
        """
        d = self._d
        for name, learned in ranker.body.named_parameters():
            weight = self.body.get_parameter(name)
            if learned.ndim == 1:
                weight[:d] = learned * dilution
                continue
            initial = weight[d:, :d].clone()
            weight.zero_()[: len(learned), : learned.shape[1]] = learned
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight[d:, :d] = initial
            elif name.endswith("v_proj.weight"):
                weight[d:, d:] = torch.eye(self._m)

    def _write_mean(self, input_rms: float) -> None:
        """The first block adds its new heads' mean to the state, with its input's norm undone."""
        output = self.body.get_parameter("layers.0.self_attn.o_proj.weight")
        output[self._d :, self._d :] = torch.eye(self._m) * _HISTORY_WEIGHT * input_rms

    def rows(self, ids: Tensor) -> Tensor:
        ranked, pairs = (functional.embedding(ids, part) for part in (self.ranked, self.pairs))
        return torch.cat([ranked, pairs * self._unit], 1)

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        return self._cross_entropy(batch, rng).mean()

    def validation_loss(self, batch: list[Example]) -> Tensor:
        return self._cross_entropy(batch, None).sum()

    def _cross_entropy(self, batch: list[Example], rng: Generator | None) -> Tensor:
        given = self._teacher.batch(batch, rng)
        scored = self.scorer.for_batch(batch, given.counted, given.ids.cpu().numpy())
        logits, taught = scored(self.logits(given)), self._teacher.probabilities(given)
        return functional.cross_entropy(logits, taught, reduction="none")


def _last_size(ranker: Ranker, sample: list[Example]) -> float:
    """Return the typical RMS of what enters the ranker's last norm."""
    batch, entered = ranker.softmax.batch(sample, None), list[Tensor]()
    with ranker.body.norm.register_forward_pre_hook(lambda _, inputs: entered.append(inputs[0])):
        ranker.hidden(ranker.rows(batch.ids)[batch.tokens], batch)
    return entered[0][batch.counted].square().mean(1).sqrt().median().item()
