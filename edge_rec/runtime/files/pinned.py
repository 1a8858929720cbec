"""Keep a model file unchanged for as long as it is served."""

import fcntl
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from edge_rec.core.errors import ModelError, UserError
from edge_rec.core.reading import file_digest

LARGEST_COPIED = 64 * 2**20
_DESCRIPTORS = Path("/proc/self/fd")
_COPIES, _PREFIX = Path("/var/tmp"), "edge-rec-pinned-"
"""Raspberry Pi OS keeps /tmp in memory, and macOS purges it and $TMPDIR after three days."""


def _state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _new_copy(*, named: bool) -> IO[bytes]:
    """Open a temporary file. A named one outlives a killed process, so those are removed first."""
    folder = _COPIES if os.access(_COPIES, os.W_OK) else None
    if not named:
        return tempfile.TemporaryFile(dir=folder)
    for path in _COPIES.glob(f"{_PREFIX}*"):
        with suppress(OSError), path.open("rb") as other:
            if os.fstat(other.fileno()).st_size:  # An empty one may be about to be locked.
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
    copy = tempfile.NamedTemporaryFile(prefix=_PREFIX, dir=folder)  # noqa: SIM115
    fcntl.flock(copy, fcntl.LOCK_SH)
    return copy


class PinnedFile:
    """Pins a model file: a small one is copied, and a large one is held open and watched."""

    def __init__(self, path: Path) -> None:
        self._path, self._owned, self.is_copy = path, ExitStack(), False
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a file. Name a GGUF file.")
        try:
            self._file: IO[bytes] = self._owned.enter_context(path.open("rb"))
        except OSError as error:
            raise UserError(f"Cannot read the model {path}: {error.strerror}.") from error
        by_descriptor, name = _DESCRIPTORS.is_dir(), path.resolve()
        if os.fstat(self._file.fileno()).st_size <= LARGEST_COPIED:
            with suppress(OSError):  # Without room for a copy, it is watched like a large one.
                copy = self._owned.enter_context(_new_copy(named=not by_descriptor))
                shutil.copyfileobj(self._file, copy)
                copy.flush()
                self._file, self.is_copy, name = copy, True, Path(str(copy.name))
        self.source = _DESCRIPTORS / str(self._file.fileno()) if by_descriptor else name
        """The path that opens the pinned file, on Linux even once that is renamed or removed."""
        self._loaded = _state(os.fstat(self._file.fileno()))

    def check(self, *, reopening: bool = False) -> None:
        """Raise if the file has changed, since mapped weights change with it or crash on a cut."""
        same = _state(os.fstat(self._file.fileno())) == self._loaded
        if same and reopening:
            same = self.source.exists() and _state(self.source.stat()) == self._loaded
        if not same:
            raise ModelError(
                f"{self._path} has changed since it was loaded. Load it again. To replace a file "
                "that is in use, write the new one beside it and rename that."
            )

    def describe(self) -> dict[str, str]:
        """Return the file's name, and the SHA-256 of what was loaded."""
        return {"model": self._path.name, "sha256": file_digest(self.source)}

    def close(self) -> None:
        self._owned.close()
