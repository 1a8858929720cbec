"""The SASRec baseline (Kang and McAuley, arXiv:1808.09781), trained with a full softmax."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from edge_rec.checkpoint.resume import Resume
from edge_rec.core.cache_key import cache_key
from edge_rec.core.machine import default_threads
from edge_rec.core.time_budget import TimeBudget
from edge_rec.core.writing import new_file
from edge_rec.data.dataset import Case, Dataset, Split
from edge_rec.data.split import held_out
from edge_rec.distill.dropout import drop
from edge_rec.distill.examples import IGNORED, Example, as_tensors
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.loop import Trainer
from edge_rec.distill.objectives.objective import ndcg_error
from edge_rec.evaluation.baselines.beside_model import VALIDATION_USERS, total_gain
from edge_rec.prompts.prompter import Prompter
from edge_rec.training.recipe import Recipe, built_in
from edge_rec.training.small_model.scratch import item_prompter

log = logging.getLogger(__name__)

_USERS_AT_ONCE = 256
LISTS = {False: "sasrec.jsonl", True: "sasrec-unseen.jsonl"}
"""The files of lists, by whether seen items are excluded."""
FAIR_LISTS = "sasrec-fair.jsonl"
"""The one of them that is better on validation."""


class SASRec(nn.Module):
    """A transformer with learned positions, causal attention, ReLU layers, and a tied head."""

    def __init__(self, tokens: int, length: int, recipe: Recipe) -> None:
        super().__init__()
        width, self._dropout = recipe.width, recipe.dropout
        self.table = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        block = nn.TransformerEncoderLayer(
            width,
            recipe.heads,
            recipe.feed_forward,
            recipe.dropout,
            batch_first=True,
            norm_first=True,
        )
        self.blocks = nn.TransformerEncoder(
            block, recipe.layers, nn.LayerNorm(width), enable_nested_tensor=False
        )
        for weight in self.blocks.parameters():  # The blocks begin as copies of one.
            if weight.ndim > 1:
                nn.init.xavier_uniform_(weight)

    def states(self, tokens: Tensor, rng: Generator | None = None) -> Tensor:
        length, width = tokens.shape[1], self.table.shape[1]
        x = functional.embedding(tokens, self.table) * width**0.5 + self.positions[:length]
        x = drop(x, self._dropout, rng) if rng else x
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        return self.blocks(x, mask, is_causal=True)

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        torch.manual_seed(rng.integers(2**32))  # The blocks' dropout draws from torch.
        return functional.cross_entropy(*self._answers(batch, rng))

    def validation_loss(self, batch: list[Example]) -> Tensor:
        return ndcg_error(*self._answers(batch, None))

    def _answers(self, batch: list[Example], rng: Generator | None) -> tuple[Tensor, Tensor]:
        """Return the logits and their labels."""
        tokens, labels = as_tensors(batch)
        labels[:, 0] = IGNORED  # The first item has no history.
        logits = self.states(tokens, rng)[labels != IGNORED] @ self.table.T
        return logits, labels[labels != IGNORED]


def sasrec_key(dataset: Dataset, split: Split, *, history: int | None, k: int, seed: int) -> str:
    options = [built_in("sasrec").model_dump(), split, history, k, seed]
    return cache_key("sasrec", options, [dataset.sequences_digest, dataset.items])


def write_sasrec_lists(
    dataset: Dataset, split: Split, out: Path, *, history: int | None, k: int, seed: int
) -> None:
    """Train on the training part, and write each user's top `k` into the folder `out`."""
    torch.manual_seed(seed)
    torch.set_num_threads(default_threads())
    prompter, tokenizer = item_prompter(dataset, history)
    recipe = built_in("sasrec")
    model = SASRec(len(tokenizer), prompter.context, recipe)
    resume = Resume(out, sasrec_key(dataset, split, history=history, k=k, seed=seed))
    job = TrainingJob(prompter, dataset, seed, TimeBudget.of(recipe.minutes), resume)
    schedule = job.sized(recipe.model_copy(update={"dropout": 0}))  # It has its own dropout.
    end = Trainer(model, model, schedule, "Training SASRec").fit(job)
    if end.epochs < schedule.epochs:
        log.warning("SASRec had time for only %.1f of its %d epochs.", end.epochs, schedule.epochs)
    cases = held_out(dataset, split)
    valid = held_out(dataset, "valid", VALIDATION_USERS)
    kept, dropped = (total_gain(valid, _lists(model, prompter, valid, k, drops)) for drops in LISTS)
    for exclude_seen, name in [*LISTS.items(), (dropped > kept, FAIR_LISTS)]:
        lists = _lists(model, prompter, cases, k, exclude_seen)
        with new_file(out / name) as draft, draft.open("w", encoding="utf-8") as file:
            for case, items in zip(cases, lists, strict=True):
                line = {"user": case.user, "case": case.id, "target": case.target, "items": items}
                file.write(json.dumps(line) + "\n")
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
