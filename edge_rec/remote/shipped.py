"""Writes the files in a device's ~/.edge-rec/ship. A study replaces only what it put there."""

import logging
import shutil
from itertools import count
from pathlib import Path

from filelock import FileLock

from edge_rec.core.reading import digest, file_digest
from edge_rec.core.writing import new_file

log = logging.getLogger(__name__)

_SHIP, _RECEIPTS = Path("ship"), Path("receipts")


def put(source: Path, name: str, study_id: str) -> Path:
    """Copy a model over the study's earlier one, or else to NAME.gguf, NAME-2.gguf and so on."""
    with FileLock("shipping.lock"):
        target = _earlier_file(name, study_id) or _free_path(name)
        if not target.exists() or file_digest(target) != file_digest(source):
            with new_file(target) as draft:
                shutil.copyfile(source, draft)
                with new_file(_receipt(study_id, target, file_digest(draft))) as receipt:
                    receipt.touch()
        return target


def _receipt(study_id: str, file: Path, sha256: str) -> Path:
    """Return the empty file which records that the study wrote these contents under this name."""
    return _RECEIPTS / digest([study_id, file.name, sha256])


def _earlier_file(name: str, study_id: str) -> Path | None:
    for file in filter(Path.is_file, _SHIP.glob(f"{name}*.gguf")):
        sha256 = file_digest(file)
        # Release 0.2 left no receipts. A study of that release has its file's SHA-256 as its id.
        if _receipt(study_id, file, sha256).exists() or (file.stem, sha256) == (name, study_id):
            return file
    return None


def _free_path(name: str) -> Path:
    if not (usual := _SHIP / f"{name}.gguf").exists():
        return usual
    free = next(path for n in count(2) if not (path := _SHIP / f"{name}-{n}.gguf").exists())
    log.warning(
        "%s is not this study's file, so the new one is %s. To use the first name, delete both "
        "and repeat the command.",
        *(usual, free),
    )
    return free
