"""Writes that appear under their final name only once they are whole."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from edge_rec.core.errors import UserError


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden folder on the same file system as `path`, so that a rename is atomic."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.mkdtemp(prefix=f".{path.name}.", suffix=".partial", dir=path.parent)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror} ({error.filename}).") from error
    try:
        yield Path(scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` if the block ends without an error."""
    path = path.resolve()
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    with _scratch_beside(path) as scratch:
        draft = scratch / "new"
        yield draft
        _flush(draft)
        draft.replace(path)


@contextmanager
def new_folder(path: Path, marker: str, ours: Callable[[str], bool]) -> Iterator[Path]:
    """Yield a folder to fill, which replaces `path` if the block ends without an error.

    An existing folder is replaced only if it is an earlier output of the same kind, known by
    its `marker` file. Whatever the user has added to it, meaning every name for which `ours`
    is false, is carried over.
    """
    path = path.resolve()
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file. Name a folder to write.")
    if path.is_dir() and any(path.iterdir()) and not (path / marker).is_file():
        raise UserError(
            f"{path} holds other files (it has no {marker}), so it is left as it is. "
            "Name a new or empty folder."
        )
    with _scratch_beside(path) as scratch:
        draft = scratch / "new"
        draft.mkdir()
        yield draft
        for file in draft.iterdir():
            _flush(file)
        if path.exists():
            for entry in list(path.iterdir()):
                if not ours(entry.name) and not (draft / entry.name).exists():
                    entry.rename(draft / entry.name)
            path.rename(scratch / "old")
        draft.rename(path)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
