"""The second stage: a Llama that keeps seen items out of its top ranks by itself.

The ranker is widened by a mark for each item: a short vector, at first random and so nearly
orthogonal to the other marks. New heads average the history's marks, and the last norm flips the
sign, so that the tied head lowers just those items. Distillation from the ranker then moves the
marks of rival items apart.
"""

import math
from typing import Self

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig

from edge_rec.train.atomic.items import ItemModel
from edge_rec.train.atomic.ranker import Ranker
from edge_rec.train.examples import Example

_SIZE = 0.3
"""Of a mark's entries, as a share of the ranker's. Small, so that the norms hardly notice."""
_HISTORY_WEIGHT = 4.0
"""Of the history's mean mark, where the last item's own has 1."""
_PENALTY = 2.0
"""What a mark of weight 1 takes from its item's logit."""
_STORED = 0.02
"""The size at which a mark's entries are stored, which sets how fast they learn."""


class Marked(ItemModel):
    ranked: Tensor

    @torch.no_grad()
    def __init__(self, config: LlamaConfig, ranker: Ranker, sample: list[Example]) -> None:
        super().__init__(config, config.hidden_size, ranker.vocabulary)
        self._ranker = ranker.eval().requires_grad_(False)
        self.register_buffer("ranked", table := ranker.table(), persistent=False)
        old = table.shape[1]
        new, typical = config.hidden_size - old, table.square().mean().sqrt().item()
        self._unit = typical * _SIZE / _STORED
        marks = functional.normalize(torch.randn(len(table), new)) * math.sqrt(new) * _STORED
        self.marks = nn.Parameter(marks * ranker.vocabulary.is_item[:, None].cpu())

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
        self.body.norm.weight[old:] = -_PENALTY * last / (new * (typical * _SIZE) ** 2)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._ranker.eval()
        return self

    def rows(self, ids: Tensor) -> Tensor:
        return torch.cat([self.ranked[ids], functional.embedding(ids, self.marks) * self._unit], 1)

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        given = self.vocabulary.batch(batch, rng)
        with torch.no_grad():
            wanted = self._ranker.ruled(self._ranker.logits(given), given).softmax(1)
        # A seen item is always in the sample, so it stands for itself alone.
        corrections = torch.zeros_like(wanted).scatter_(1, given.seen, given.offsets[given.seen])
        return functional.cross_entropy(self.logits(given) - corrections, wanted)

    def check(self, batch: list[Example]) -> Tensor:
        given = self.vocabulary.batch(batch, None)
        labels = given.labels[given.counted]
        return functional.cross_entropy(self.logits(given), labels, reduction="sum")


def _last_size(ranker: Ranker, sample: list[Example]) -> float:
    """The typical RMS of what enters the ranker's last norm."""
    batch, entered = ranker.vocabulary.batch(sample, None), list[Tensor]()
    with ranker.body.norm.register_forward_pre_hook(lambda _, inputs: entered.append(inputs[0])):
        ranker.hidden(ranker.rows(batch.ids)[batch.tokens], batch)
    return entered[0][batch.counted].square().mean(1).sqrt().median().item()
