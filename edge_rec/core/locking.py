"""Allows only one writer for each output, whether it is a file or a folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from edge_rec.core.errors import UserError, cannot_write, naming_a_full_disk

_DESCRIPTORS = ("/dev", "/dev/fd", "/proc/self/fd")
_RESERVED: ContextVar[tuple[Path, ...]] = ContextVar("reserved", default=())


@contextmanager
def reserved(*outputs: Path | None) -> Iterator[None]:
    """Refuse every other writer of these outputs. The locks end with the process, however it ends.

    No output is created, and the holder may reserve an output again.
    """
    with ExitStack() as held:
        for output in filter(None, outputs):
            if not is_stream(output) and (path := output.resolve()) not in _RESERVED.get():
                held.enter_context(naming_a_full_disk(output))
                for file in _lock_files(path):
                    held.enter_context(_holding(file, output))
                held.callback(_RESERVED.reset, _RESERVED.set((*_RESERVED.get(), path)))
        yield


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create and reserve a folder that is written in place. A new one is removed if left empty."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder to write.")
    with _created(folder, folder), reserved(folder):
        yield


def is_stream(path: Path) -> bool:
    """Tell whether the path is a pipe or a device, which a rename would replace by a plain file."""
    special = path.exists() and not (path.is_file() or path.is_dir())
    return special or (path.is_file() and str(path.absolute().parent) in _DESCRIPTORS)


def _lock_files(path: Path) -> list[Path]:
    """A folder's lock is inside it, since its parent may be read-only or another mount.

    A writer that began before the folder existed holds the lock beside it.
    """
    beside = path.parent / f".{path.name}.lock"
    return [path / ".lock", *filter(Path.exists, [beside])] if path.is_dir() else [beside]


@contextmanager
def _holding(file: Path, output: Path) -> Iterator[None]:
    lock = FileLock(file, blocking=False)
    with _created(file.parent, output):
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another edge-rec is writing {output}. Wait for it, or name another output."
            ) from None
        except OSError as error:
            raise cannot_write(output, error) from error
        try:
            yield
        finally:
            file.unlink(missing_ok=True)  # filelock notices if it locked a removed file.
            lock.release()


@contextmanager
def _created(folder: Path, output: Path) -> Iterator[None]:
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(output, error) from error
    try:
        yield
    finally:
        with suppress(OSError):
            for each in missing:
                each.rmdir()
