"""One writer for each output folder."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edge_rec.core.errors import UserError

log = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make a folder this process's alone to write. The lock goes with the process, however it ends.

    A folder that had to be made is removed again if it is left empty.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder to write.")
    made = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror} ({error.filename}).") from error
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            made = False
            raise UserError(
                f"Another edge-rec is writing {folder}. Wait for it, or name another folder."
            ) from None
        except OSError:
            log.warning(
                "The file system of %s has no locks. Run one command on it at a time.", folder
            )
        yield
    finally:
        if made and not any(folder.iterdir()):
            folder.rmdir()
        os.close(handle)
