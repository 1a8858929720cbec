"""Training a compressed model to give the dense model's token distributions."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import torch

from edge_rec.checkpoint.checkpoint import TABLES, Checkpoint
from edge_rec.checkpoint.resume import Resume, save_tensors
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import training_examples
from edge_rec.prompts.prompter import Prompter
from edge_rec.train.examples import sequence_examples
from edge_rec.train.loop import Trainer
from edge_rec.train.recipe import Schedule

_MOST_EPOCHS = 12
_CHECKS = 256
_RATE = 0.03
"""The peak learning rate, as a share of the typical weight, which differs tenfold among models."""
_LARGE_MODEL = 3 * 10**7
"""In parameters. Such a model gets few steps, so its batches and its rate are smaller."""


class Distiller:
    """Both models are whole in memory. All that they see is of the training part."""

    def __init__(self, student: Checkpoint, teacher: Checkpoint, seed: int) -> None:
        self._student, self._model = student, student.model()
        large = self._model.num_parameters() > _LARGE_MODEL
        for table in (self._model.get_input_embeddings(), self._model.get_output_embeddings()):
            table.weight.requires_grad_(TABLES in student.card.ranks)
        matrices = (p for p in self._model.model.layers.parameters() if p.ndim > 1)
        typical = torch.stack([p.detach().square().mean().sqrt() for p in matrices]).median().item()
        schedule = Schedule(
            optimizer="adamw",
            epochs=_MOST_EPOCHS,
            batch_tokens=512 if large else 2048,
            learning_rate=typical * _RATE / (10 if large else 1),
            weight_decay=0,
            dropout=0,
        )
        self._trainer = Trainer(self._model, schedule, seed, teacher.model())

    def train(
        self,
        prompter: Prompter,
        dataset: Dataset,
        deadline: float,
        resume: Resume,
    ) -> dict[str, Any]:
        sequences = [prompter.catalog.numbers(s) for s in training_examples(dataset).values()]
        examples = partial(sequence_examples, prompter, sequences)
        # Not the calibration samples, which the closed form fits too well to be beaten on.
        checks = examples(random.Random(0))[:_CHECKS]
        end = self._trainer.fit(examples, checks, deadline, resume)
        return {"epochs": round(end.chosen_epoch, 3), "seconds": round(end.seconds, 1)}

    def write(self, folder: Path) -> None:
        state = self._model.state_dict()
        name = "factored-rest" if self._student.card.ranks else "model"
        tensors = {key: state[key] for key in self._student.shapes}
        save_tensors(tensors, folder / f"{name}.safetensors", format="pt")
        self._student.config.save_pretrained(folder)
