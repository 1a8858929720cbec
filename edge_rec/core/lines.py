"""The lines of a text file of any size, gzipped or not, within limits that no real file nears."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.core.reading import utf16_of

LONGEST_LINE = 8 * 2**20
"""In characters."""
MOST_EXPANSION = 200
"""How many times its packed size a gzipped file may unpack to, once past `FREE_EXPANSION`."""
FREE_EXPANSION = 32 * 2**20

_OTHER_FORMATS = {
    b"PK\3\4": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"BZh9": "packed by bzip2. Unpack it first",
    b"\xfd7zX": "packed by xz. Unpack it first",
    b"\x28\xb5\x2f\xfd": "packed by zstd. Unpack it first",
}
_CHARACTERS_BETWEEN_CHECKS = 2**20


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("edge-rec-1252", _as_windows_1252)


def first_bytes(path: Path) -> bytes:
    if path.exists() and not path.is_file():  # A pipe could not be read a second time.
        raise UserError(f"{path} is {'a folder' if path.is_dir() else 'a pipe'}. Name a file.")
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_lines(path: Path) -> Iterator[str]:
    """Each line with its `\\n`. Bytes that are not UTF-8 are read as Windows-1252."""
    magic = first_bytes(path)
    if magic in _OTHER_FORMATS:
        raise UserError(f"{path} is {_OTHER_FORMATS[magic]}.")
    try:
        yield from _limited(path, zipped=magic[:2] == b"\x1f\x8b")
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Copy it again.") from error


def _limited(path: Path, *, zipped: bool) -> Iterator[str]:
    size = path.stat().st_size
    with path.open("rb") as raw, progress.task(f"Reading {path.name}", 100, "%") as update:
        stream = gzip.GzipFile(fileobj=raw) if zipped else raw
        wide = utf16_of(stream.peek(2)[:2])
        text = io.TextIOWrapper(stream, wide or "utf-8-sig", None if wide else "edge-rec-1252")
        number = read = checked = 0
        while line := text.readline(LONGEST_LINE + 1):
            number, read = number + 1, read + len(line)
            if read - checked > _CHARACTERS_BETWEEN_CHECKS:
                checked = read
                update(100 * raw.tell() / size, "")
                if len(line) > LONGEST_LINE:
                    raise UserError(
                        f"{path}, line {number} is over the limit of {LONGEST_LINE:,} characters. "
                        "If the file is one JSON array, save it with a record on each line."
                    )
                if read > max(FREE_EXPANSION, MOST_EXPANSION * raw.tell()):
                    raise UserError(
                        f"{path} unpacks to over {MOST_EXPANSION} times its size, which no real "
                        "log does. If it is one, unpack it first."
                    )
            yield line
        update(100, "")
