"""Writes files and folders so that they get their final name only once they are whole."""

import errno
import fcntl
import glob
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from edge_rec.core.errors import UserError, cannot_write, is_disk_full, naming_a_full_disk
from edge_rec.core.inputs import check_not_an_input
from edge_rec.core.locking import is_stream, reserved

_CANNOT_WRITE = (errno.EIO, errno.EROFS, errno.EACCES, errno.EPERM)


def _why_a_write_failed(error: Exception, scratch: Path) -> str | None:
    """Return the system's reason if `error` is from a write in `scratch`, other than no room."""
    if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
        return error.strerror if Path(error.filename or scratch).is_relative_to(scratch) else None
    code = re.search(r"\(os error (\d+)\)", str(error))  # This is how safetensors reports it.
    is_other = code and not isinstance(error, UserError) and not is_disk_full(error)
    return os.strerror(int(code[1])) if code and is_other else None


@contextmanager
def _scratch_for(path: Path) -> Iterator[Path]:
    """Yield a hidden folder on the same file system as `path`, so that a rename is atomic."""
    home, prefix = path if path.is_dir() else path.parent, f".{path.name}."
    with naming_a_full_disk(path):
        try:
            home.mkdir(parents=True, exist_ok=True)
            for folder in {home, path.parent}:
                _remove_abandoned(folder, prefix)
            scratch = Path(tempfile.mkdtemp(prefix=prefix, suffix=".partial", dir=home))
        except OSError as error:
            raise cannot_write(path, error) from error
        try:
            with FileLock(scratch / "lock"):
                yield scratch
        except Exception as error:
            if reason := _why_a_write_failed(error, scratch):
                raise UserError(f"Cannot write {path}: {reason}.") from error
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned(home: Path, prefix: str) -> None:
    """Remove the scratch folders of killed writers. A running writer still holds its lock."""
    for scratch in home.glob(f"{glob.escape(prefix)}*.partial"):
        with suppress(OSError), FileLock(scratch / "lock", blocking=False):
            shutil.rmtree(scratch)


@contextmanager
def _streamed(path: Path) -> Iterator[Path]:
    with naming_a_full_disk(path), tempfile.TemporaryDirectory() as scratch:
        yield (draft := Path(scratch) / "new")
        # Opened anew, a redirected stdout would have a position of its own.
        target = os.dup(1) if os.path.samestat(path.stat(), os.fstat(1)) else path
        with draft.open("rb") as source, io.BufferedWriter(io.FileIO(target, "a")) as stream:
            shutil.copyfileobj(source, stream)


def sync(handle: int) -> None:
    """Write a file's data to the disk. On macOS, fsync alone leaves it in the drive's cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):  # Some file systems lack it.
            fcntl.fcntl(handle, fcntl.F_FULLFSYNC)
            return
    os.fsync(handle)


def _flush(path: Path) -> None:
    """Send a file's data, or a folder's names, to the disk."""
    handle = os.open(path, os.O_RDONLY)
    try:
        sync(handle)
    except OSError:
        if not path.is_dir():  # Not every file system can flush a folder.
            raise
    finally:
        os.close(handle)


@contextmanager
def new_file(path: Path, *, may_be_input: bool = False) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` if the block ends without an error."""
    if not may_be_input:
        check_not_an_input(path)
    if is_stream(path):
        with _streamed(path) as draft:
            yield draft
        return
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
    for old in path.iterdir() if occupied else ():
        if ours(old.name):
            check_not_an_input(old)
    with reserved(path), _scratch_for(path) as scratch:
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


def replace_json(path: Path, value: object) -> None:
    with new_file(path) as draft:
        write_json(draft, value)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
