"""The SASRec baseline (Kang and McAuley, arXiv:1808.09781), trained with a full softmax."""

import json
import logging
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from edge_rec.checkpoint.resume import Resume
from edge_rec.checkpoint.tokenizer import CheckpointTokenizer
from edge_rec.core.machine import default_threads
from edge_rec.core.writing import new_file
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import Case
from edge_rec.prompts.encoding import build_prompter
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.spec import SpecRequest
from edge_rec.train.dropout import drop
from edge_rec.train.examples import IGNORED, Example, as_tensors
from edge_rec.train.lesson import Lesson
from edge_rec.train.loop import Trainer
from edge_rec.train.recipe import Schedule
from edge_rec.train.scratch import new_tokenizer

log = logging.getLogger(__name__)

_WIDTH, _HEADS, _BLOCKS, _DROPOUT, _MINUTES = 64, 2, 2, 0.5, 24
_SCHEDULE = Schedule(optimizer="adamw", epochs=12, batch_tokens=1024, dropout=0)
_USERS_AT_ONCE = 256


class SASRec(nn.Module):
    """Learned positions, causal attention, ReLU layers, and a head tied to the embedding."""

    def __init__(self, tokens: int, length: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(tokens, _WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(length, _WIDTH))
        self.first_norm = nn.LayerNorm(_WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, _HEADS, 4 * _WIDTH, _DROPOUT, batch_first=True)
            for _ in range(_BLOCKS)
        )

    def states(self, tokens: Tensor, rng: Generator | None = None) -> Tensor:
        length = tokens.shape[1]
        x = self.first_norm(functional.embedding(tokens, self.table) + self.positions[:length])
        x = drop(x, _DROPOUT, rng) if rng else x
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return x

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        torch.manual_seed(rng.integers(2**32))  # The blocks' dropout draws from torch.
        return self._losses(batch, rng).mean()

    def check(self, batch: list[Example]) -> Tensor:
        return self._losses(batch, None).sum()

    def _losses(self, batch: list[Example], rng: Generator | None) -> Tensor:
        tokens, labels = as_tensors(batch)
        labels[:, 0] = IGNORED  # The first item has no history.
        logits = self.states(tokens, rng)[labels != IGNORED] @ self.table.T
        return functional.cross_entropy(logits, labels[labels != IGNORED], reduction="none")


def write_sasrec_lists(
    dataset: Dataset,
    cases: list[Case],
    out: Path,
    *,
    history: int | None,
    k: int,
    exclude_seen: bool,
    seed: int,
) -> None:
    """Train on the training part, and write each case's top `k` as `score` reads it."""
    torch.manual_seed(seed)
    torch.set_num_threads(default_threads())
    spec = SpecRequest(history=history).completed("atomic")
    tokenizer, length = new_tokenizer(spec, dataset, 260), spec.history + 2
    prompter = build_prompter(spec, dataset, CheckpointTokenizer(tokenizer), length)
    model = SASRec(len(tokenizer), length)
    resume = Resume(out, [dataset.sequences_digest, dataset.items, asdict(spec), seed])
    lesson = Lesson(prompter, dataset, seed, time.monotonic() + 60 * _MINUTES, resume)
    schedule = lesson.sized(_SCHEDULE)
    end = Trainer(model, model, schedule, "Training SASRec").fit(lesson)
    if end.epochs < schedule.epochs:
        log.warning("SASRec had time for only %.1f of its %d epochs.", end.epochs, schedule.epochs)
    with new_file(out) as draft, draft.open("w", encoding="utf-8") as file:
        for case, items in zip(cases, _lists(model, prompter, cases, k, exclude_seen), strict=True):
            file.write(
                json.dumps({"user": case.user, "target": case.target, "items": items}) + "\n"
            )
    resume.clear()


@torch.no_grad()
def _lists(
    model: SASRec, prompter: Prompter, cases: list[Case], k: int, exclude_seen: bool
) -> Iterator[list[str]]:
    catalog = prompter.catalog
    head = model.eval().table[torch.from_numpy(catalog.paths.tokens)]
    for start in range(0, len(cases), _USERS_AT_ONCE):
        histories = [catalog.numbers(c.history) for c in cases[start : start + _USERS_AT_ONCE]]
        prompts = [torch.tensor(prompter.prompt(history).tokens) for history in histories]
        states = model.states(nn.utils.rnn.pad_sequence(prompts, batch_first=True))
        last = states[range(len(prompts)), [len(prompt) - 1 for prompt in prompts]]
        for history, scores in zip(histories, last @ head.T, strict=True):
            if exclude_seen:
                scores[history] = -torch.inf
            best = scores.topk(min(k, len(scores)))
            yield [catalog.ids[item] for item in best.indices[best.values.isfinite()].tolist()]
