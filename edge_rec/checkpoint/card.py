"""edge_rec.json: what a checkpoint needs beyond Hugging Face's own files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from edge_rec.core.errors import UserError
from edge_rec.core.reading import check_version, read_json_object
from edge_rec.core.writing import new_folder, write_json
from edge_rec.prompts.spec import PromptSpec

FILE = "edge_rec.json"
FORMAT_VERSION = 1
_WRITTEN = (
    FILE,
    "*config.json",
    "tokenizer.*",
    "chat_template.jinja",
    "model*.safetensors*",
    "factored-*.safetensors",
)


@dataclass(frozen=True)
class Card:
    spec: PromptSpec | None = None
    catalog: str | None = None
    """The fingerprint of the catalogue that the model was trained or calibrated on."""
    ranks: dict[str, int] = field(default_factory=dict)
    """By module name. Empty for a dense model."""
    provenance: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Card":
        """The folder's card, or a blank one for a checkpoint from elsewhere."""
        path = folder / FILE
        if not path.exists():
            return cls()
        stored = read_json_object(path)
        check_version(stored.get("format_version"), FORMAT_VERSION, path)
        try:
            spec = PromptSpec(**stored["spec"])
            return cls(spec, stored["catalog"], dict(stored["ranks"]), dict(stored["provenance"]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{path} is damaged: {error!r}.") from error

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, {"format_version": FORMAT_VERSION, **asdict(self)})


@contextmanager
def new_checkpoint(path: Path) -> Iterator[Path]:
    """A folder to write a checkpoint into, which takes the name `path` once it is whole."""
    with new_folder(path, FILE, lambda name: any(fnmatch(name, p) for p in _WRITTEN)) as folder:
        yield folder
