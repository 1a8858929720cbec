"""A GGUF file's header, read by ggml's own parser, which is far faster than the gguf package."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from edge_rec.core.errors import UserError
from edge_rec.core.lines import first_bytes
from edge_rec.core.reading import refuse_lfs_pointer
from edge_rec.runtime.bindings.ggml import FileParams, Pointer, array_at, first_error, ggml

T = TypeVar("T")

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?"}
_NUMBERS |= {10: "u8", 11: "i8", 12: "f8"}


@dataclass(frozen=True)
class StoredTensor:
    type: int
    shape: tuple[int, ...]
    """(rows, columns), as in torch. A vector is one row."""
    offset: int
    size: int


@dataclass(frozen=True, eq=False)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    """All keys but the tokenizer's tables, which are large, and which only llama.cpp reads."""
    tensors: dict[str, StoredTensor]
    source: Path
    """Where the file's bytes are read: `path`, or a `PinnedFile`'s place."""

    def damaged(self, cause: str) -> UserError:
        return UserError(f"{self.path} is damaged: {cause}. Copy or convert it again.")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.metadata.get(key, default)
        if not isinstance(value, kind):
            raise self.damaged(f"{key} is missing or of the wrong type")
        return value

    def read(self, tensor: StoredTensor) -> NDArray[np.uint8]:
        """Return a copy of its bytes."""
        return np.fromfile(self.source, np.uint8, tensor.size, offset=tensor.offset)

    @property
    def factored(self) -> bool:
        return any(name.endswith(".left") for name in self.tensors)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())


def read_gguf(path: Path, source: Path | None = None) -> GgufFile:
    source = source or path
    try:
        with source.open("rb") as opened:
            magic = opened.read(4)
    except OSError as error:
        raise UserError(f"Cannot read the model {path}: {error.strerror}.") from error
    if magic != b"GGUF":
        refuse_lfs_pointer(path)
        raise UserError(f"{path} is {'not a GGUF file' if magic else 'empty'}.")
    with _header(path, source) as header:
        file = GgufFile(path, _metadata(header), _tensors(header), source)
    if file.metadata.get("general.type") == "adapter":
        raise UserError(
            f"{path} is a LoRA adapter, not a model. Merge it into its base with llama.cpp's "
            "llama-export-lora, or pass the PEFT folder that it was made from to `convert`."
        )
    if file.get("split.count", int, 1) > 1:
        raise UserError(
            f"{path} is one part of a split model. Join the parts with llama-gguf-split --merge."
        )
    needed = max((tensor.offset + tensor.size for tensor in file.tensors.values()), default=0)
    if (size := source.stat().st_size) < needed:
        raise UserError(f"{path} is cut short: it has {size:,} of {needed:,} bytes. Copy it again.")
    return file


@contextmanager
def _header(path: Path, source: Path) -> Iterator[Pointer]:
    header = ggml().gguf_init_from_file(os.fsencode(source), FileParams(True, None))
    if not header:
        raise UserError(f"{path} is damaged or cut short ({first_error()}). Copy it again.")
    try:
        yield header
    finally:
        ggml().gguf_free(header)


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _metadata(header: Pointer) -> dict[str, Any]:
    g = ggml()
    metadata: dict[str, Any] = {}
    for index in range(g.gguf_get_n_kv(header)):
        key, kind = _text(g.gguf_get_key(header, index)), g.gguf_get_kv_type(header, index)
        if kind != _ARRAY or not key.startswith("tokenizer."):
            metadata[key] = _value(header, index, _text)
    return metadata


def _value(header: Pointer, index: int, text: Callable[[bytes], object]) -> Any:
    g = ggml()
    if (kind := g.gguf_get_kv_type(header, index)) == _STRING:
        return text(g.gguf_get_val_str(header, index))
    if kind != _ARRAY:
        return array_at(g.gguf_get_val_data(header, index), _NUMBERS[kind], 1).item()
    kind, length = g.gguf_get_arr_type(header, index), g.gguf_get_arr_n(header, index)
    if kind == _STRING or length == 0:
        return [text(g.gguf_get_arr_str(header, index, i)) for i in range(length)]
    return array_at(g.gguf_get_arr_data(header, index), _NUMBERS[kind], length).copy()


def _tensors(header: Pointer) -> dict[str, StoredTensor]:
    g = ggml()
    tensors = {}
    for index in range(g.gguf_get_n_tensors(header)):
        columns, rows, *more = array_at(g.gguf_get_tensor_ne(header, index), np.int64, 4).tolist()
        tensors[_text(g.gguf_get_tensor_name(header, index))] = StoredTensor(
            g.gguf_get_tensor_type(header, index),
            (rows, columns) if more == [1, 1] else (*more[::-1], rows, columns),
            g.gguf_get_data_offset(header) + g.gguf_get_tensor_offset(header, index),
            g.gguf_get_tensor_size(header, index),
        )
    return tensors


def is_gguf(path: Path) -> bool:
    """Tell a GGUF file by its first bytes or its name, so that a damaged one is refused as such."""
    return path.suffix.lower() == ".gguf" or (path.is_file() and first_bytes(path) == b"GGUF")


class StoredKey(NamedTuple):
    """A key as the gguf writer takes it. Strings are bytes: a token may be no UTF-8."""

    value: Any
    type: int
    element_type: int | None = None


def stored_keys(file: GgufFile, wanted: Callable[[str], object]) -> dict[str, StoredKey]:
    """Return the `wanted` keys with their types, the tokenizer's tables too."""
    g, keys = ggml(), {}
    with _header(file.path, file.source) as header:
        for index in range(g.gguf_get_n_kv(header)):
            if wanted(key := _text(g.gguf_get_key(header, index))):
                kind, value = g.gguf_get_kv_type(header, index), _value(header, index, bytes)
                keys[key] = StoredKey(
                    value.tolist() if isinstance(value, np.ndarray) else value,
                    kind,
                    g.gguf_get_arr_type(header, index) if kind == _ARRAY else None,
                )
    return keys


def token_texts(file: GgufFile) -> list[str]:
    """Return the text of each token, or nothing if the file has no tokenizer."""
    keys = stored_keys(file, "tokenizer.ggml.tokens".__eq__)
    return [_text(token) for key in keys.values() for token in key.value]
