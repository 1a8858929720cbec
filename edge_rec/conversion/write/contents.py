"""What is to go into a GGUF file, with its tensors still on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gguf import GGUFValue
from numpy.typing import NDArray

from edge_rec.conversion.quantize.rounding import Gram
from edge_rec.runtime.files.bundle import Bundle


@dataclass(frozen=True)
class LazyTensor:
    """A tensor of the file, to be read only when its turn comes."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], NDArray[Any]]
    is_head: bool = False
    as_is: int | None = None
    """If set, `load` gives rows of this type's bytes, to be copied. Otherwise it gives float32."""
    gram: Callable[[], Gram] | None = None
    """Returns the Gram matrix of the layer's inputs, if its rounding is calibrated."""


@dataclass(frozen=True)
class Contents:
    architecture: str
    settings: dict[str, GGUFValue]
    """The keys that llama.cpp reads: the model's shape and its tokenizer."""
    tensors: list[LazyTensor]
    bundle: Bundle
