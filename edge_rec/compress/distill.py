"""Training a compressed model to give the dense model's token distributions."""

import random
from pathlib import Path

import torch
from transformers import PreTrainedModel

from edge_rec.checkpoint.checkpoint import TABLES, Checkpoint
from edge_rec.checkpoint.resume import save_tensors
from edge_rec.core.provenance import (
    DistillationRecord,
)
from edge_rec.train.job import TrainingJob
from edge_rec.train.loop import Trainer
from edge_rec.train.objectives import Imitation
from edge_rec.train.recipe import Schedule

_MOST_EPOCHS = 12
_CHECKS = 256
_RATE = 0.03
"""The peak learning rate, as a share of the typical weight, which differs tenfold among models."""
_STATE_WEIGHT = 4.0
"""Chosen on a small recommender. It is untried on an LLM, whose states are left out of the loss."""
_LARGE_MODEL = 3 * 10**7
"""In parameters. Such a model gets few steps, so its batches and its rate are smaller."""


def distill(
    student: Checkpoint, teacher: Checkpoint, job: TrainingJob, folder: Path
) -> DistillationRecord:
    """Write the trained student. Both are whole in memory, and see the training part alone."""
    model = student.model()
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.requires_grad_(TABLES in student.metadata.ranks)
    large = model.num_parameters() > _LARGE_MODEL
    imitation = Imitation(model, teacher.model(), 0 if large else _STATE_WEIGHT)
    trainer = Trainer(model, imitation, _schedule(model, large), keep_initial_if_best=True)
    # Not the calibration samples, which the closed form fits too well to be beaten on.
    end = trainer.fit(job, validation=job.epoch(random.Random(0))[:_CHECKS])

    state, name = model.state_dict(), "factored-rest" if student.metadata.ranks else "model"
    tensors = {key: state[key] for key in student.shapes}
    save_tensors(tensors, folder / f"{name}.safetensors", format="pt")
    student.config.save_pretrained(folder)
    return {"epochs": round(end.chosen_epoch, 3), "seconds": round(end.seconds, 1)}


def _schedule(model: PreTrainedModel, large: bool) -> Schedule:
    matrices = (p for p in model.model.layers.parameters() if p.ndim > 1)
    typical = torch.stack([p.detach().square().mean().sqrt() for p in matrices]).median().item()
    return Schedule(
        optimizer="adamw",
        epochs=_MOST_EPOCHS,
        batch_tokens=512 if large else 1024,
        learning_rate=typical * _RATE / (10 if large else 1),
        weight_decay=0,
        dropout=0,
    )
