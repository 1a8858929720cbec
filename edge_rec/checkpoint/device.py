"""Runs torch on the device that --device names."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from edge_rec.core.errors import UserError
from edge_rec.core.machine import default_threads

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")
"""torch has an exception for this on CUDA alone. Elsewhere its message says one of these."""


def torch_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available, "mps": torch.mps.is_available}
    if name not in ("cpu", *available):
        raise UserError(f"The device is cpu, cuda or mps, not {name!r}.")
    if name in available and not available[name]():
        raise UserError(f"torch finds no {name} device here. Use --device cpu.")
    return torch.device(name)


@contextmanager
def computing() -> Iterator[None]:
    """Set torch's threads, and turn running out of memory into a `UserError`."""
    torch.set_num_threads(default_threads())
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise
        device = next((name for name in ("cuda", "mps") if name.upper() in str(error)), "cpu")
        remedy = "Close other programs" if device == "cpu" else "Use --device cpu"
        raise UserError(
            f"The {device} device ran out of memory. {remedy}, or use a smaller model. The "
            "same command carries on from the work that was saved."
        ) from error


def float64_device(device: torch.device) -> torch.device:
    """Return where to compute at float64. Of the GPUs, only CUDA's can."""
    return device if device.type == "cuda" else torch.device("cpu")


def as_float64(values: Tensor) -> Tensor:
    return values.to(float64_device(values.device)).double()
