"""The prompt spec: how a history and an answer are written as text."""

from dataclasses import asdict, dataclass, replace
from typing import Literal

from edge_rec.core.errors import UserError

ItemFormat = Literal["title", "semantic"]
SLOT = "{history}"


@dataclass(frozen=True)
class PromptSpec:
    item_format: ItemFormat
    template: str
    separator: str
    terminator: str
    history: int = 20

    def __post_init__(self) -> None:
        if self.item_format not in ("title", "semantic"):
            raise UserError(f"The item format is title or semantic, not {self.item_format!r}.")
        if self.template.count(SLOT) != 1:
            raise UserError(f"The template must hold {SLOT} exactly once: {self.template!r}.")
        if self.history < 1:
            raise UserError(f"The history must be at least 1 item long, not {self.history}.")
        if self.item_format == "title" and not self.terminator:
            raise UserError("Titles need a terminator, since one title can begin another.")

    @property
    def opening(self) -> str:
        return self.template.partition(SLOT)[0]

    @property
    def closing(self) -> str:
        return self.template.partition(SLOT)[2]

    def render(self, texts: list[str]) -> str:
        return self.opening + self.separator.join(texts) + self.closing


# Each closes with its separator, so that every item of a sequence stands where an answer would.
_DEFAULTS = {
    "title": PromptSpec("title", f"Items a customer bought, oldest first:\n{SLOT}\n", "\n", "\n"),
    "semantic": PromptSpec("semantic", SLOT, "", ""),
}


@dataclass(frozen=True)
class SpecRequest:
    """The parts of a spec that a user asked for, by flags or in a study."""

    item_format: ItemFormat | None = None
    template: str | None = None
    separator: str | None = None
    terminator: str | None = None
    history: int | None = None

    def completed(self, fallback: ItemFormat) -> PromptSpec:
        """The spec for a model that has none: the request over its item format's defaults."""
        asked = {key: value for key, value in asdict(self).items() if value is not None}
        return replace(_DEFAULTS[self.item_format or fallback], **asked)

    def check(self, stored: PromptSpec, model: object) -> None:
        """Refuse a request that contradicts the spec that a model was built with."""
        for key, asked in asdict(self).items():
            if asked is not None and asked != getattr(stored, key):
                flag = "--" + key.replace("_", "-")
                raise UserError(
                    f"{model} was built with {flag} {getattr(stored, key)!r}, not {asked!r}. "
                    "Leave the flag out, or build another model."
                )
