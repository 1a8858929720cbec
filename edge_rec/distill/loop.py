"""The optimisation loop: a fixed number of epochs, shortened to fit a time limit."""

import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from edge_rec.checkpoint.resume import Resume
from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.core.time_budget import TimeBudget
from edge_rec.distill.dropout import dropout
from edge_rec.distill.examples import Example, batches
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.muon import Muon
from edge_rec.distill.objectives.objective import Objective
from edge_rec.distill.schedule import Schedule

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 180.0
_WARM_UP = 0.03
_CLOCK_GRACE = 0.1
_MOST_FOR_VALIDATION = 0.05
"""One validation may take this share of the time. Its sample is cut to fit."""


@dataclass
class TrainingState:
    """How far training has come. Two runs in the same state carry on alike."""

    epoch: int = 0
    step: int = 0
    epochs: float = 0.0
    done: float = 0.0
    """The share of the schedule that has passed."""
    seconds: float = 0.0
    checks: int = 0
    """How many batches of validation there is time for."""
    check_seconds: float = 0.0
    chosen_epoch: float = 0.0
    validation_loss: float = math.inf
    """The mean of the objective's validation loss, at the chosen epoch."""


def _rate(done: float) -> float:
    """Return the share of the peak learning rate: a short warm-up, then a cosine to zero."""
    return min(1.0, (done + 1e-3) / _WARM_UP) * (1 + math.cos(math.pi * done)) / 2


def _optimizers(learning: dict[str, nn.Parameter], schedule: Schedule) -> list[Optimizer]:
    """Return AdamW, and Muon for the blocks' matrices if the schedule asks for it."""
    matrices = {name: p for name, p in learning.items() if p.ndim > 1}
    in_blocks = [name for name in matrices if ".layers." in name and schedule.optimizer == "muon"]
    muon = [Muon([matrices.pop(n) for n in in_blocks], schedule.weight_decay)] if in_blocks else []
    groups = [
        {"params": list(matrices.values()), "weight_decay": schedule.weight_decay},
        {"params": [p for p in learning.values() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return [torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True), *muon]


@torch.no_grad()
def mean_loss(objective: Objective, checks: list[list[Example]]) -> float:
    total = 0.0
    for batch in checks:
        total += objective.validation_loss(batch).item()
        progress.advance(1 / len(checks))
    return total / sum(map(len, checks))


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        schedule: Schedule,
        title: str = "Training",
        *,
        keep_initial_if_best: bool = False,
    ) -> None:
        """With `keep_initial_if_best`, the start competes too, and all the time is used."""
        self._model, self._objective, self._schedule = model, objective, schedule
        self._title, self._keep_initial_if_best = title, keep_initial_if_best
        self._grace = 0.0 if keep_initial_if_best else _CLOCK_GRACE
        self._learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._optimizers = _optimizers(self._learning, schedule)
        self._best: dict[str, Tensor] = {}
        self._at = TrainingState()
        self.validation_batches: list[list[Example]] = []
        """The batches that `fit` had time for."""

    def fit(
        self,
        job: TrainingJob,
        epoch: Callable[[random.Random], list[Example]] | None = None,
        validation: list[Example] | None = None,
    ) -> TrainingState:
        """Train until the epochs end or the deadline nears, and keep the best epoch.

        `epoch` and `validation` take the place of the job's own.

        The schedule follows the clock once the epochs fall behind it, so a run that is short of
        time still ends at a low learning rate. One that is not gives the same weights every time.
        """
        seed, resume = job.seed, job.resume
        epoch, validation = epoch or job.epoch, validation or job.validation
        schedule = self._schedule
        checks = batches(validation, schedule.batch_tokens, random.Random(seed))
        if not self._restore(resume):
            self._size_validation(checks, job.budget)
            if self._keep_initial_if_best:
                with progress.task("Validating the given model", 100, "%", each_pass=100) as update:
                    self._keep_if_best(checks[: self._at.checks])
                    update(100, "")
        at, checks = self._at, checks[: self._at.checks]
        self.validation_batches = checks
        saved = time.monotonic()
        start = saved - at.seconds
        allowed = max(job.budget.seconds_left - 1.3 * at.check_seconds, 1e-9)
        with progress.task(self._title, 100, "%") as update:
            while at.done < 1:
                rng = random.Random(f"{seed}:{at.epoch}")
                steps = batches(epoch(rng), schedule.batch_tokens, rng)
                while at.step < len(steps) and at.done < 1:
                    began = time.monotonic()
                    draws = np.random.default_rng([seed, at.epoch, at.step])
                    loss = self._learn(steps[at.step], draws)
                    at.step, now = at.step + 1, time.monotonic()
                    at.epochs, at.seconds = at.epoch + at.step / len(steps), now - start
                    clock = (at.seconds + now - began) / allowed  # At the end of one more step.
                    behind = (clock - self._grace) / (1 - self._grace)
                    at.done = min(max(at.done, at.epochs / schedule.epochs, behind), 1)
                    if now - saved >= SECONDS_BETWEEN_SAVES and at.done < 1:
                        self.save(resume)
                        saved = time.monotonic()
                    best = f", validation {at.validation_loss:.3f}" if self._best else ""
                    update(
                        100 * min(max(at.done, clock), 1),
                        f"epoch {at.epochs:.2f}, loss {loss:.2f}{best}",
                    )
                if job.validation_is_learned:
                    at.validation_loss = math.inf
                self._keep_if_best(checks)
                at.epoch, at.step = at.epoch + 1, 0
                if time.monotonic() - start >= allowed:
                    at.done = 1
        if not self._best:
            raise UserError("Training diverged: the loss is not finite. Lower the learning_rate.")
        self._model.load_state_dict(self._best, strict=False)
        return at

    def _learn(self, batch: list[Example], rng: np.random.Generator) -> float:
        self._model.train()
        with dropout(self._model, self._schedule.dropout, rng):
            loss = self._objective.loss(batch, rng, self._at.done)
        loss.backward()
        nn.utils.clip_grad_norm_(self._learning.values(), 1.0)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self._schedule.learning_rate * _rate(self._at.done)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def _validation_loss(self, checks: list[list[Example]]) -> float:
        self._model.eval()
        return mean_loss(self._objective, checks)

    def _size_validation(self, checks: list[list[Example]], budget: TimeBudget) -> None:
        """Time a few batches, to know how many fit and how long to leave for the last round."""
        began = time.monotonic()
        self._validation_loss(checks[:2])
        each = (time.monotonic() - began) / len(checks[:2])
        affordable = int(_MOST_FOR_VALIDATION * budget.seconds_left / each)
        self._at.checks = max(1, min(len(checks), affordable))
        self._at.check_seconds = each * self._at.checks

    def _keep_if_best(self, checks: list[list[Example]]) -> None:
        if (loss := self._validation_loss(checks)) < self._at.validation_loss:
            self._at.validation_loss, self._at.chosen_epoch = loss, self._at.epochs
            self._best = {n: p.detach().to("cpu", copy=True) for n, p in self._learning.items()}

    def save(self, resume: Resume) -> None:
        tensors: dict[str, Tensor] = {f"now/{name}": p for name, p in self._learning.items()}
        tensors |= {f"best/{name}": value for name, value in self._best.items()}
        for name, parameter in self._learning.items():
            for optimizer in self._optimizers:
                moments = optimizer.state.get(parameter, {})
                tensors |= {f"{name}/{moment}": value for moment, value in moments.items()}
        resume.save(tensors, asdict(self._at))

    def _restore(self, resume: Resume) -> bool:
        if (stored := resume.load()) is None:
            return False
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in stored[0].items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor
        self._model.load_state_dict(groups.pop("now"), strict=False)
        self._best, self._at = groups.pop("best", {}), TrainingState(**stored[1])
        moments = {self._learning[name]: state for name, state in groups.items()}
        for optimizer in self._optimizers:
            own = [p for group in optimizer.param_groups for p in group["params"]]
            state = {number: moments[parameter] for number, parameter in enumerate(own)}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        log.info("Resuming at epoch %.2f from %s.", self._at.epochs, resume.folder)
        return True
