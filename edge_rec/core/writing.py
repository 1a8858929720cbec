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
def _scratch_for(path: Path) -> Iterator[Path]:
    """A hidden folder on the same file system as `path`, so that a rename is atomic."""
    home = path if path.is_dir() else path.parent
    try:
        home.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.mkdtemp(prefix=f".{path.name}.", suffix=".partial", dir=home)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror} ({error.filename}).") from error
    try:
        yield Path(scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _flush(path: Path) -> None:
    """Send a file's data, or a folder's names, to the disk."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError:
        if not path.is_dir():  # Not every file system can flush a folder.
            raise
    finally:
        os.close(handle)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` if the block ends without an error."""
    path = path.resolve()
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    with _scratch_for(path) as scratch:
        draft = scratch / "new"
        yield draft
        _flush(draft)
        draft.replace(path)
        _flush(path.parent)


@contextmanager
def new_folder(path: Path, marker: str, ours: Callable[[str], object]) -> Iterator[Path]:
    """Yield a folder to fill, whose files go to `path` if the block ends without an error.

    An existing folder must be empty, or an earlier output of the same kind, known by its
    versioned `marker` file. Only its files for which `ours` holds are replaced.
    """
    path = path.resolve()
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file. Name a folder to write.")
    occupied = path.is_dir() and any(entry.name[0] != "." for entry in path.iterdir())
    marked = (path / marker).is_file() and b'"format_version"' in (path / marker).read_bytes()
    interrupted = path / f".{marker}.replaced"
    if occupied and not marked and not interrupted.exists():
        raise UserError(
            f"{path} holds other files (and no {marker} of edge-rec's), so it is left as it is. "
            "Name a new or empty folder."
        )
    with _scratch_for(path) as scratch:
        draft = scratch / "new"
        draft.mkdir()
        yield draft
        for file in draft.iterdir():
            _flush(file)
        if not path.exists():
            draft.rename(path)
            return
        # The marker goes first and comes back last, so old and new files never pass as one whole.
        interrupted.touch()
        for old in sorted(path.iterdir(), key=lambda file: file.name != marker):
            if ours(old.name):
                old.unlink()
        for new in sorted(draft.iterdir(), key=lambda file: file.name == marker):
            new.replace(path / new.name)
        interrupted.unlink()


def clear_drafts(folder: Path) -> None:
    """Remove what killed writes have left in a `locked` folder."""
    for scratch in folder.glob(".*.partial"):
        shutil.rmtree(scratch, ignore_errors=True)


def replace_json(path: Path, value: object) -> None:
    with new_file(path) as draft:
        write_json(draft, value)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
