"""steps.json: which of a study's outputs are done, and from what."""

import logging
from collections.abc import Callable
from pathlib import Path

from edge_rec.core.reading import check_version, digest, file_digest, read_json_object
from edge_rec.core.writing import replace_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class StepCache:
    def __init__(self, folder: Path, on_ready: Callable[[str], None]) -> None:
        """`on_ready` is told the name of each output once it is there."""
        self.folder, self._file, self._on_ready = folder, folder / "steps.json", on_ready
        self._steps: dict[str, dict[str, str]] = {}
        if self._file.exists():
            stored = read_json_object(self._file)
            check_version(stored.get("format_version"), FORMAT_VERSION, self._file)
            self._steps = stored.get("steps", {})

    def is_current(self, name: str, key: str) -> bool:
        """Whether an output is there, unchanged, and was made under this key."""
        path = self.folder / name
        return path.exists() and self._steps.get(name) == {"inputs": key, "output": _hash(path)}

    def record(self, name: str, key: str) -> None:
        self._steps[name] = {"inputs": key, "output": _hash(self.folder / name)}
        replace_json(self._file, {"format_version": FORMAT_VERSION, "steps": self._steps})

    def make(self, name: str, key: str, step: Callable[[Path], object]) -> Path:
        """Run `step` on the output's path, unless the output is up to date."""
        path = self.folder / name
        if self.is_current(name, key):
            log.info("Up to date: %s", path)
        else:
            step(path)
            self.record(name, key)
        self._on_ready(name)
        return path


def _hash(path: Path) -> str:
    """Of a file, or of a folder's data: a note or a .DS_Store put beside it changes nothing."""
    if path.is_file():
        return file_digest(path)
    data = (f for f in path.iterdir() if f.suffix in (".json", ".jsonl", ".safetensors"))
    return digest({file.name: file_digest(file) for file in data if file.name[0] != "."})
