"""What is to go into a GGUF file, with its tensors still on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gguf import GGUFValue, GGUFWriter
from numpy.typing import NDArray

from edge_rec.conversion.quantize.rounding import Gram
from edge_rec.runtime.files.bundle import Bundle


@dataclass(frozen=True)
class LazyTensor:
    """This is a tensor of the file, to be read only when its turn comes."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], NDArray[Any]]
    is_head: bool = False
    as_is: int | None = None
    """If set, `load` gives rows of this type's bytes, to be copied. Otherwise it gives float32."""
    gram: Callable[[], Gram] | None = None
    """This is set if its rounding is to be calibrated."""


@dataclass(frozen=True)
class Contents:
    architecture: str
    write_settings: Callable[[GGUFWriter], None]
    """This adds the keys that llama.cpp reads: the model's shape and its tokenizer."""
    tensors: list[LazyTensor]
    bundle: Bundle


def settings_of(contents: Contents) -> dict[str, GGUFValue]:
    """Return the keys that `write_settings` adds."""
    writer = GGUFWriter(None, contents.architecture)
    contents.write_settings(writer)
    return {key: field for key, field in writer.kv_data[0].items() if key != "general.architecture"}
