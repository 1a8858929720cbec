"""OUT.resume: the state of a long job, from which the same command carries on."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from edge_rec import __version__
from edge_rec.core.errors import UserError
from edge_rec.core.writing import new_file

_MARKER = "edge_rec.resume"


class Resume:
    """`key` is the job's cache key, without its minutes: a state of another job is refused."""

    def __init__(self, out: Path, key: str) -> None:
        out = out.resolve()
        self.folder = out.with_name(f"{out.name}.resume")
        self._state = self.folder / "main.state"
        self._key = f"{key} {__version__}"
        if self.folder.exists() and not (self.folder / _MARKER).exists():
            raise UserError(
                f"{self.folder} is in the way: edge-rec needs that name for unfinished work on "
                f"{out}. Move it."
            )

    def part(self, name: str) -> "Resume":
        """Return another state of the same job, in the same folder."""
        part = copy.copy(self)
        part._state = self.folder / f"{name}.state"
        return part

    @property
    def saved(self) -> bool:
        return self._state.exists()

    def load(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        found = None
        for path in self.folder.glob("[a-z]*.state"):  # Every part must be this job's.
            try:
                with safe_open(path, "pt") as stored:
                    if stored.metadata().get("key") != self._key:
                        raise self._refusal()
                    if path == self._state:
                        names = stored.keys()
                        tensors = {name: stored.get_tensor(name).clone() for name in names}
                        found = tensors, json.loads(stored.metadata()["facts"])
            except SafetensorError:
                raise self._refusal() from None
        return found

    def _refusal(self) -> UserError:
        return UserError(
            f"{self.folder} holds unfinished work that is damaged, or is of other settings or "
            "another release. Repeat the earlier command to resume it, or delete that folder."
        )

    def place_for(self, name: str) -> Path:
        """Return a path for something else that the job makes on its way."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / _MARKER).touch()
        return self.folder / name

    def save(self, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        replace_tensors(
            tensors, self.place_for(self._state.name), key=self._key, facts=json.dumps(facts)
        )

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def save_tensors(tensors: dict[str, Tensor], path: Path, **metadata: str) -> None:
    flat = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_file(flat, path, metadata or None)


def replace_tensors(tensors: dict[str, Tensor], path: Path, **metadata: str) -> None:
    with new_file(path) as draft:
        save_tensors(tensors, draft, **metadata)
