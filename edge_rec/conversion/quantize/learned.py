"""`--rounding learned`: distillation through the rounding, with a straight-through gradient.

A weight is level × scale. Its level is its latent value, rounded against its block's first scale.
The scale itself learns as a factor on that first one. The file gets these very levels and scales.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.weights import EMBEDDING, HEAD
from edge_rec.conversion.options import ConvertOptions
from edge_rec.conversion.quantize.ggml_types import GgmlType
from edge_rec.conversion.quantize.levels import LEVELS, best_scales, pack
from edge_rec.conversion.quantize.mixes import stored_types
from edge_rec.conversion.quantize.rounding import quantize
from edge_rec.conversion.write.architecture import as_in_gguf, gguf_name
from edge_rec.conversion.write.contents import Contents, LazyTensor
from edge_rec.distill.compressed import train_student
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.student import Weight

_RATE = 0.5
"""The share of the usual rate. It is low, since a step can move a weight by a whole level."""
_SCALE_RATE = 0.3


class _StraightThrough(torch.autograd.Function):
    """Returns the rounded values, and passes their gradient to the latent ones too.

    Adam takes no notice of a gradient's size, so their units need not agree.
    """

    @staticmethod
    def forward(context: Any, latent: Tensor, rounded: Tensor) -> Tensor:
        return rounded.view_as(rounded)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


def _as_f16(values: Tensor) -> Tensor:
    return _StraightThrough.apply(values, values.detach().half().float())


class StoredWeight(Weight):
    """A weight of a floating-point type. `shape` is the file's, which may be padded."""

    def __init__(self, values: Tensor, kind: GgmlType, shape: tuple[int, ...]) -> None:
        super().__init__(values)
        self._kind = kind
        sizes = zip(shape[::-1], values.shape[::-1], strict=True)
        self._zeros = [count for size, own in sizes for count in (0, size - own)]

    def forward(self) -> Tensor:
        values = super().forward()
        return values if self._kind == GgmlType.F32 else _as_f16(values)

    @torch.no_grad()
    def stored(self) -> NDArray[Any]:
        values = functional.pad(self(), self._zeros)
        values = values if self._kind == GgmlType.F32 else values.half()
        return values.cpu().numpy().view(np.uint8)


class RoundedWeight(StoredWeight):
    def __init__(self, values: Tensor, kind: GgmlType, shape: tuple[int, ...]) -> None:
        super().__init__(values, kind, shape)
        self._shape = shape
        scales = best_scales(kind, self._blocks(values).cpu().numpy())
        self._first = torch.from_numpy(scales).to(values.device)
        self._steps = (self.unit / self._first).where(self._first != 0, 0)
        self.gain = nn.Parameter(torch.zeros_like(self._first))

    def _blocks(self, values: Tensor) -> Tensor:
        whole = functional.pad(values, self._zeros) if any(self._zeros) else values
        return whole.reshape(-1, LEVELS[self._kind].block)

    def _scales(self) -> Tensor:
        scales = self._first * (_SCALE_RATE * self.gain).exp()
        return _as_f16(scales)

    @torch.no_grad()
    def _levels(self) -> Tensor:
        return (self._blocks(self.latent) * self._steps).round_().clamp_(*LEVELS[self._kind][1:])

    def forward(self) -> Tensor:
        rows, columns = self.latent.shape
        rounded = (self._scales() * self._levels()).view(self._shape)
        rounded = rounded if rounded.shape == self.latent.shape else rounded[:rows, :columns]
        return _StraightThrough.apply(self.latent, rounded)

    @torch.no_grad()
    def stored(self) -> NDArray[Any]:
        scales, levels = self._scales().cpu().numpy(), self._levels().cpu().numpy()
        return pack(self._kind, scales, levels).reshape(self._shape[0], -1)


def with_learned_rounding(
    contents: Contents,
    checkpoint: Checkpoint,
    teacher: Checkpoint,
    options: ConvertOptions,
    job: TrainingJob,
) -> Contents:
    """Return `contents`, padded but not yet trimmed, with levels and scales that were learned."""
    tensors = {tensor.name: tensor for tensor in contents.tensors}
    kinds = {name: GgmlType(kind) for name, kind in stored_types(contents.tensors, options).items()}

    def learner(name: str, values: Tensor) -> Weight:
        stored = gguf_name(name, checkpoint.family)
        kind, shape = kinds[stored], tensors[stored].shape
        shape = (len(values), shape[1]) if name in (EMBEDDING, HEAD) else shape
        return (RoundedWeight if kind in LEVELS else StoredWeight)(values, kind, shape)

    student, record = train_student(checkpoint, teacher, learner, job, _RATE)

    def load(name: str, planned: LazyTensor) -> NDArray[Any]:
        weight = student.learning[name]
        assert isinstance(weight, StoredWeight)
        if name not in (EMBEDDING, HEAD):
            if len(planned.shape) == 1:
                return as_in_gguf(checkpoint, name, weight().detach().cpu()).numpy()
            return as_in_gguf(checkpoint, name, torch.from_numpy(weight.stored())).numpy()
        table = quantize(planned.name, planned.load(), kinds[planned.name])
        table = table.view(np.uint8).reshape(planned.shape[0], -1)
        table[student.rows] = weight.stored()
        return table

    for name in checkpoint.shapes:
        planned = tensors[gguf_name(name, checkpoint.family)]
        tensors[planned.name] = replace(
            planned, load=partial(load, name, planned), as_is=kinds[planned.name]
        )
    bundle = contents.bundle
    bundle = replace(bundle, provenance={**bundle.provenance, "rounding_training": record})
    return replace(contents, tensors=[*tensors.values()], bundle=bundle)
