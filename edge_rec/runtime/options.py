"""How a file is to be served. Importing this imports nothing heavy."""

from dataclasses import dataclass
from typing import Literal

EngineName = Literal["llama", "ggml"]
Search = Literal["beam", "list", "held-list"]
LIST_TOKENS = 512


@dataclass(frozen=True)
class Serving:
    """None leaves the choice to edge-rec."""

    engine: EngineName | None = None
    threads: int | None = None
    beams: int = 20
    k: int = 10
