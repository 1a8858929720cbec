"""The catalogue's lists as a GGUF file holds them.

Version 1 has GGUF arrays, which spend 8 bytes on each string's length. Version 2 has each list as
zlib's bytes: of a JSON array for strings, and of little-endian int32 for numbers.
"""

import json
import zlib
from collections.abc import Sequence

import numpy as np

from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.files.gguf_file import GgufFile

_INT = "<i4"


def packed_texts(texts: Sequence[str]) -> bytes:
    return zlib.compress(json.dumps([*texts], separators=(",", ":")).encode(), 9)


def packed_numbers(numbers: Ints) -> bytes:
    return zlib.compress(numbers.astype(_INT).tobytes())


def read_texts(file: GgufFile, key: str, version: int) -> list[str]:
    if version == 1:
        return file.get(key, list)
    try:
        texts = json.loads(zlib.decompress(file.get(key, np.ndarray).tobytes()))
    except (zlib.error, ValueError) as error:
        raise file.damaged(f"{key} cannot be unpacked ({error})") from error
    if not isinstance(texts, list) or set(map(type, texts)) != {str}:
        raise file.damaged(f"{key} is not a list of texts")
    return texts


def read_numbers(file: GgufFile, key: str, version: int) -> Ints:
    stored = file.get(key, np.ndarray)
    try:
        numbers = stored if version == 1 else np.frombuffer(zlib.decompress(stored.tobytes()), _INT)
    except (zlib.error, ValueError) as error:
        raise file.damaged(f"{key} cannot be unpacked ({error})") from error
    return numbers.astype(np.int64)
