"""What is to go into a GGUF file, with its tensors still on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gguf import GGMLQuantizationType, GGUFWriter
from numpy.typing import NDArray

from edge_rec.convert.quantize import Gram
from edge_rec.runtime.files.bundle import Bundle


@dataclass(frozen=True)
class LazyTensor:
    """A tensor of the file, to be read only when its turn comes."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], NDArray[Any]]
    is_head: bool = False
    as_is: GGMLQuantizationType | None = None
    """If set, `load` gives data of this type, to be copied. Otherwise it gives float32."""
    gram: Callable[[], Gram] | None = None
    """If its rounding is to be calibrated."""


@dataclass(frozen=True)
class Contents:
    architecture: str
    write_settings: Callable[[GGUFWriter], None]
    """Adds the keys that llama.cpp reads: the model's shape and its tokenizer."""
    tensors: list[LazyTensor]
    bundle: Bundle
