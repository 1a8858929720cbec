"""Other projects' evaluation protocols, which `--protocol` names. presets.toml holds them."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from edge_rec.core.flag import flag_name

PresetName = Literal["minionerec", "lc-rec", "openonerec", "llmrank"]
EOS = "{eos}"


@dataclass(frozen=True)
class Preset:
    """A preset holds what a project's evaluation code does. The defaults are edge-rec's own."""

    options: Mapping[str, Any] = field(default_factory=dict)
    """Defaults for the fields of `EvalProtocol`."""
    history: int | None = None
    hit: Literal["item", "answer"] = "item"
    """With `answer`, a code or a title takes one rank, and is a hit for every item that has it."""
    decoding: Literal["catalogue", "levels", "vocabulary"] = "catalogue"
    """A beam may take its children in the trie, any token of its level, or any token at all."""
    reranks: bool = False
    """If set, the prompt shows the candidates, and the model writes them in its order."""
    prompt_end: str | None = None
    """The line breaks that end the prompt, which an example's file may have changed."""
    terminator: str | None = None
    """The text that is scored after a code. {eos} stands for the model's end-of-sequence token."""


_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
PRESETS = {name: Preset(**table) for name, table in _TABLES.items()}


def preset_named(name: object) -> Preset:
    """Return that preset, or edge-rec's own protocol for any other name."""
    return PRESETS.get(str(name), Preset())


def protocol_label(stored: Mapping[str, object]) -> str:
    """Return the name of a run's protocol, and the flags by which the run departs from it."""
    if not (name := stored.get("protocol")):
        return "edge-rec protocol"
    own = {"length_penalty": 0, "prior_weight": 0, **preset_named(name).options}
    stated_anyway = ("metric", "candidates", "cutoffs")
    changed = [k for k in own if k not in stated_anyway and stored.get(k) not in (None, own[k])]
    return f"{name} protocol" + f" with other {', '.join(map(flag_name, changed))}" * bool(changed)
