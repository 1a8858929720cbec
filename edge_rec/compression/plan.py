"""What a step is given, and the shape of the model that the steps plan."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.resume import Resume
from edge_rec.checkpoint.tensor_cache import TensorCache, Tensors
from edge_rec.compression.calibration import Activations
from edge_rec.compression.options import CompressOptions
from edge_rec.compression.ranks import Shapes, least_ranks, parameters, share_budget
from edge_rec.core.families import LINEARS
from edge_rec.core.time_budget import TimeBudget
from edge_rec.distill.answers import Answers
from edge_rec.distill.examples import Example


@dataclass(frozen=True)
class CompressionJob:
    checkpoint: Checkpoint
    options: CompressOptions
    samples: list[Example]
    answers: Answers
    tensor_cache: TensorCache
    resume: Resume
    budget: TimeBudget

    @property
    def scored_cache(self) -> TensorCache:
        """Return the cache for results that depend on which of the model's outputs are scored."""
        return self.tensor_cache.of("catalogue" if self.answers.forks else "plain")

    def work_file(self, name: str) -> Path:
        """Return a path for a result that a stopped run, or another variant of a sweep, reuses."""
        cache, name = self.scored_cache, f"{self.scored_cache.of(name).key}.safetensors"
        return cache.folder / name if cache.folder else self.resume.place_for(name)


@dataclass(frozen=True)
class CompressionPlan:
    config: Any
    ranks: dict[str, int]
    layer_parameters: int
    blocks: tuple[int, ...] = ()
    """The blocks that are kept, or nothing if none is dropped."""


@dataclass(frozen=True)
class BlockJob:
    whole: CompressionJob
    index: int
    block: nn.Module
    """A step changes it in place, and one that calibrates moves `dense` past the original."""

    ranks: dict[str, int]
    """The keys are the layers' names inside the block."""

    new_config: Any
    dense: Activations | None
    compressed: Activations | None
    """The block's inputs in each model, if the method needs them. The step that corrects
    drift moves `compressed` past the changed block."""
    tensor_cache: TensorCache
    budget: TimeBudget
    """The block's share of the time."""
    shared: Tensors = field(default_factory=dict)
    """A step may leave tensors here for a later one, such as Gram matrices."""

    def load_original(self) -> nn.Module:
        return self.whole.checkpoint.block(self.index)


def linear_shapes(checkpoint: Checkpoint) -> Shapes:
    blocks = range(checkpoint.config.num_hidden_layers)
    names = [f"model.layers.{index}.{linear}" for index in blocks for linear in LINEARS]
    stored = {name: checkpoint.shapes[f"{name}.weight"] for name in names}
    return {name: (shape[0], shape[1]) for name, shape in stored.items()}


def factored_plan(checkpoint: Checkpoint, ranks: dict[str, int]) -> CompressionPlan:
    return CompressionPlan(checkpoint.config, ranks, parameters(linear_shapes(checkpoint), ranks))


def plan_by_losses(job: CompressionJob, measure: Callable[[], Tensors]) -> CompressionPlan:
    """Spend the budget where it saves the most. `measure` returns each layer's loss by rank."""
    shapes, budget = linear_shapes(job.checkpoint), (job.options.keep, job.options.rank_multiple)
    if job.options.keep == 1:
        return factored_plan(job.checkpoint, {})
    least_ranks(shapes, *budget)  # Refuses a budget before the measuring, not after.
    losses = {name: by_rank.tolist() for name, by_rank in measure().items()}
    return factored_plan(job.checkpoint, share_budget(shapes, losses, *budget))
