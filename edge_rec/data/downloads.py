"""Downloads the paper's three datasets on first use, from one pinned commit."""

import hashlib
import os
import time
from pathlib import Path

from platformdirs import user_cache_path

from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.core.reading import user_path
from edge_rec.core.writing import new_file

_ORIGIN = (
    "https://raw.githubusercontent.com/Mr-Peach0301/MindRec/"
    "af842adff0eefaefa3e5a5072cd5f388ba8f1a21/data"
)
BLOB_IDS = {
    "Instruments": {
        "inter": "89733901ab247616059e03c620bf3edff59bc549",
        "index": "aacb28a8d908a4432c9eba9792b466436497da98",
        "item": "e1b565483dc55f63dc260aab13d0b3e1d73420fd",
    },
    "Games": {
        "inter": "174c640025d2a12fc62081381a7e6885c3ed69a4",
        "index": "83b42ca4aa65aa00da2e8d3ac88bd89551002320",
        "item": "5ca3711d3ab8342e05b469e89654cf860457d6d1",
    },
    "Arts": {
        "inter": "14458a7bb2c2f2be979963cccd4f750d20922ad1",
        "index": "eb5137dfcc47b5dcd5892ec12b9a6e8e03be723d",
        "item": "1c214be3483fdd119f145a1f2f0d9e249d918f51",
    },
}
"""The files' hashes, as `git hash-object` gives them."""

PAUSES = (1.0, 3.0)
"""A download waits this many seconds before each retry."""
_TIMEOUT = 20
_MAX_BYTES = 256 * 2**20


def blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def cache_folder(name: str) -> Path:
    chosen = os.environ.get("EDGE_REC_CACHE")
    return (user_path(chosen) if chosen else user_cache_path("edge-rec")) / name


def fetch(name: str, *kinds: str) -> Path:
    """Download these kinds of file unless they are cached, and return the dataset's folder."""
    origin = os.environ.get("EDGE_REC_MIRROR", _ORIGIN).rstrip("/")
    files = {kind: cache_folder(name) / f"{name}.{kind}.json" for kind in kinds}
    for kind, file in files.items():
        if file.exists() and blob_id(file.read_bytes()) != BLOB_IDS[name][kind]:
            raise UserError(
                f"{file} is not the published file. Delete it to fetch that, or keep your own "
                "copy in another folder and pass that folder as the data."
            )
    for kind, file in files.items():
        if file.exists():
            continue
        try:
            content = _with_retries(f"{origin}/{name}/{file.name}", BLOB_IDS[name][kind])
        except (OSError, ValueError) as error:
            missing = [f"  {origin}/{name}/{f.name}" for f in files.values() if not f.exists()]
            raise UserError(
                f"Cannot download {file.name}: {error}.\n"
                f"Without a network, fetch these elsewhere and put them in {file.parent}:\n"
                + "\n".join(missing)
            ) from error
        with new_file(file) as draft:
            draft.write_bytes(content)
    return cache_folder(name)


def _with_retries(url: str, expected: str) -> bytes:
    for pause in PAUSES:
        try:
            return _download(url, expected)
        except OSError as error:
            if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
                raise
            time.sleep(pause)
    return _download(url, expected)


def _download(url: str, expected: str) -> bytes:
    import requests  # It brings its own certificates, which python.org's Python on a Mac lacks.

    content = bytearray()
    with requests.get(url, timeout=_TIMEOUT, stream=True) as response:
        response.raise_for_status()
        size = int(response.headers.get("Content-Length") or _MAX_BYTES)
        with progress.task(f"Downloading {url.rpartition('/')[2]}", size / 1000, "kB") as update:
            for chunk in response.iter_content(2**16):
                content += chunk
                if len(content) > _MAX_BYTES:
                    break
                update(len(content) / 1000, "")
    if blob_id(bytes(content)) != expected:
        raise OSError("what arrived is not the published file (its hash differs)")
    return bytes(content)
