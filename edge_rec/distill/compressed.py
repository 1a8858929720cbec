"""Training a compressed or rounded model to predict what the uncompressed one does."""

import random
from collections.abc import Callable
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.core.provenance import DistillationRecord
from edge_rec.distill.examples import Example
from edge_rec.distill.forward import learns_in_bfloat16
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.loop import Trainer
from edge_rec.distill.objectives.divergence import Divergence
from edge_rec.distill.schedule import Schedule
from edge_rec.distill.student import FunctionalModel, Weight, scored_rows
from edge_rec.distill.teachers.uncompressed import UncompressedTeacher

_MOST_EPOCHS = 12
_CHECKS = 256
_RATE, _RATE_IF_LARGE = 0.03, 0.01
"""The peak learning rate, as a share of each tensor's size."""
_DIVERGENCE_FOR_FULL_RATE = 0.1
"""The steps' own noise adds about this much to an LLM's divergence at a position. So a student that
starts nearer to its teacher gets a rate that is lower in proportion."""
_LEAST_SHARE, _PROBES = 0.01, 32
_STATE_WEIGHT = 4.0
"""The weight of the last states' error, chosen on a small recommender. An LLM's loss has none."""


@torch.no_grad()
def _share_of_rate(objective: Divergence, examples: list[Example]) -> float:
    rng = np.random.default_rng(0)
    divergence = fmean(objective.loss([example], rng, 1).item() for example in examples)
    return min(1, max(_LEAST_SHARE, divergence / _DIVERGENCE_FOR_FULL_RATE))


def train_student(
    checkpoint: Checkpoint,
    teacher: Checkpoint,
    learner: Callable[[str, Tensor], Weight | None],
    job: TrainingJob,
    rate: float = 1.0,
) -> tuple[FunctionalModel, DistillationRecord]:
    """Return the trained student. Both models are whole in memory, and see the training part."""
    prompter, large = job.prompter, teacher.is_large
    rows, bfloat16 = scored_rows(checkpoint, prompter, job.seed), learns_in_bfloat16(teacher)
    student = FunctionalModel(checkpoint, rows, learner, bfloat16=bfloat16)
    sizes = "num_hidden_layers", "hidden_size"
    alike = all(getattr(checkpoint.config, key) == getattr(teacher.config, key) for key in sizes)
    frozen = FunctionalModel(teacher, rows, lambda *_: None, bfloat16=bfloat16)
    state_weight = _STATE_WEIGHT if alike and not large else 0
    objective = Divergence(student, UncompressedTeacher(frozen, job.answers), state_weight)
    # Not the calibration samples, which the closed form fits too well to be beaten on.
    checks = job.epoch(random.Random(0))[:_CHECKS]
    rate *= _RATE_IF_LARGE * _share_of_rate(objective, checks[:_PROBES]) if large else _RATE
    schedule = Schedule(
        optimizer="adamw",
        epochs=_MOST_EPOCHS,
        batch_tokens=512 if large else 1024,
        learning_rate=rate,
        weight_decay=0,
        dropout=0,
    )
    trainer = Trainer(student, objective, schedule, "Distilling", keep_initial_if_best=True)
    # The teacher gives the answers, so new orders of the same items are new examples.
    end = trainer.fit(job, job.shuffled_epoch, checks)
    return student, {"epochs": round(end.chosen_epoch, 3), "seconds": round(end.seconds, 1)}
