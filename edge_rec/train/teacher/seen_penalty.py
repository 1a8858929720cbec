"""The second stage for atomic items: a Llama that keeps seen ones out of its top ranks by itself.

The ranker is widened by a mark for each item: a short vector, at first random and so nearly
orthogonal to the other marks. New heads average the history's marks, and the last norm flips the
sign, so that the tied head lowers just those items. Imitating the teacher then moves the marks of
rival items apart, and writes its pairs into the table.
"""

import math

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig

from edge_rec.train.examples import Example
from edge_rec.train.teacher.ranker import Ranker
from edge_rec.train.teacher.sampled_softmax import ItemModel
from edge_rec.train.teacher.teacher import Teacher

_SIZE = 0.3
"""Of a mark's entries, as a share of the ranker's. Small, so that the norms hardly notice."""
_HISTORY_WEIGHT = 4.0
"""Of the history's mean mark, where the last item's own has 1."""
_PENALTY = 2.0
"""What a mark of weight 1 takes from its item's logit."""
_STORED = 0.02
"""The size at which a mark's entries are stored, which sets how fast they learn."""


class SeenPenaltyModel(ItemModel):
    @torch.no_grad()
    def __init__(self, config: LlamaConfig, teacher: Teacher, sample: list[Example]) -> None:
        ranker, table = teacher.ranker, teacher.table
        super().__init__(config, config.hidden_size, ranker.softmax)
        self._teacher, self.ranked = teacher, nn.Parameter(table.clone())
        old = table.shape[1]
        new, typical = config.hidden_size - old, table.square().mean().sqrt().item()
        self._unit = typical * _SIZE / _STORED
        marks = functional.normalize(torch.randn(len(table), new)) * math.sqrt(new) * _STORED
        self.marks = nn.Parameter(marks * ranker.softmax.is_item[:, None].cpu())

        diluted = math.sqrt(old / config.hidden_size)  # What the new entries do to a norm's RMS.
        for name, learned in ranker.body.named_parameters():
            weight = self.body.get_parameter(name)
            if learned.ndim == 1:
                weight[:old] = learned * diluted
                continue
            start = weight[old:, :old].clone()
            weight.zero_()[: len(learned), : learned.shape[1]] = learned
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight[old:, :old] = start
            elif name.endswith("v_proj.weight"):
                weight[old:, old:] = torch.eye(new)
        copying = self.body.get_parameter("layers.0.self_attn.o_proj.weight")
        copying[old:, old:] = torch.eye(new) * _HISTORY_WEIGHT * typical * diluted
        last = _last_size(ranker, sample) * diluted
        penalty = _PENALTY if ranker.unseen_only else 0
        self.body.norm.weight[old:] = -penalty * last / (new * (typical * _SIZE) ** 2)

    def rows(self, ids: Tensor) -> Tensor:
        ranked, marks = (functional.embedding(ids, part) for part in (self.ranked, self.marks))
        return torch.cat([ranked, marks * self._unit], 1)

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        given = self._teacher.batch(batch, rng)
        return functional.cross_entropy(self.logits(given), self._teacher.probabilities(given))

    def validation_loss(self, batch: list[Example]) -> Tensor:
        given = self._teacher.batch(batch, None)
        wanted = self._teacher.probabilities(given)
        return functional.cross_entropy(self.logits(given), wanted, reduction="sum")


def _last_size(ranker: Ranker, sample: list[Example]) -> float:
    """The typical RMS of what enters the ranker's last norm."""
    batch, entered = ranker.softmax.batch(sample, None), list[Tensor]()
    with ranker.body.norm.register_forward_pre_hook(lambda _, inputs: entered.append(inputs[0])):
        ranker.hidden(ranker.rows(batch.ids)[batch.tokens], batch)
    return entered[0][batch.counted].square().mean(1).sqrt().median().item()
