"""Trains the compressed model to predict what its teacher does, within --minutes."""

from pathlib import Path

import torch
from torch import Tensor

from edge_rec.checkpoint.checkpoint import TABLES, Checkpoint
from edge_rec.checkpoint.resume import save_tensors
from edge_rec.checkpoint.weights import EMBEDDING, HEAD
from edge_rec.core.provenance import DistillationRecord
from edge_rec.distill.compressed import train_student
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.student import Weight


def train(
    checkpoint: Checkpoint, teacher: Checkpoint, job: TrainingJob, folder: Path
) -> DistillationRecord:
    """Write the trained model into `folder`. Its tables learn only if they are factored."""

    def learner(name: str, values: Tensor) -> Weight | None:
        frozen = name in (EMBEDDING, HEAD) and TABLES not in checkpoint.metadata.ranks
        return None if frozen else Weight(values)

    student, record = train_student(checkpoint, teacher, learner, job)
    tensors = {name: checkpoint.weights[name] for name in checkpoint.shapes}
    with torch.no_grad():
        for name, weight in student.learning.items():
            tensors[name][student.rows if name in (EMBEDDING, HEAD) else ...] = weight().cpu()
    stem = "factored-rest" if checkpoint.metadata.ranks else "model"
    save_tensors(tensors, folder / f"{stem}.safetensors", format="pt")
    checkpoint.config.save_pretrained(folder)
    return record
