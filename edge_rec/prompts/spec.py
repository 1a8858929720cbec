"""The prompt spec: how a history and an answer are written as text."""

from dataclasses import asdict, dataclass, replace
from typing import Literal, get_args

from edge_rec.core.errors import UserError
from edge_rec.prompts.chat import ChatFormat

ItemFormat = Literal["title", "semantic", "atomic"]
SLOT = "{history}"


@dataclass(frozen=True)
class PromptSpec:
    item_format: ItemFormat
    template: str
    separator: str
    terminator: str
    history: int = 20
    descriptions: bool = False
    """Whether a history shows each title with its description. An answer never does."""
    item_tokens: int | None = None
    """An item in a history is cut to this many tokens."""
    prompt_tokens: int | None = None
    """The oldest items are dropped until a prompt has at most this many."""
    own_codes: bool = False
    """Whether `train` made the codes. They then travel with the model, not with the dataset."""

    def __post_init__(self) -> None:
        if self.item_format not in get_args(ItemFormat):
            raise UserError(f"The item format {self.item_format!r} is not one that edge-rec knows.")
        if self.template.count(SLOT) != 1:
            raise UserError(f"The template must hold {SLOT} exactly once: {self.template!r}.")
        if self.history < 1:
            raise UserError(f"The history must be at least 1 item long, not {self.history}.")
        if self.item_format == "title" and not self.terminator:
            raise UserError("Titles need a terminator, since one title can begin another.")
        if self.item_format != "title" and (self.descriptions or self.item_tokens):
            raise UserError("--descriptions and --item-tokens need --item-format title.")

    @property
    def opening(self) -> str:
        return self.template.partition(SLOT)[0]

    @property
    def closing(self) -> str:
        return self.template.partition(SLOT)[2]

    @property
    def answers_everywhere(self) -> bool:
        """Whether each item of a history stands just as an answer would."""
        return self.closing == self.separator and not (self.descriptions or self.item_tokens)

    def render(self, texts: list[str]) -> str:
        return self.opening + self.separator.join(texts) + self.closing


BOUGHT = f"Items a customer bought, oldest first:\n{SLOT}\n"
_NEXT_TITLE = f"{BOUGHT}\nTitle of the next item they bought:\n"
_QUESTION = f"{BOUGHT}\nWhich item will they buy next? Answer with its title only."
_TOKENS_WITH_DESCRIPTION = 64


@dataclass(frozen=True)
class PromptOptions:
    """The parts of a spec that a user asked for, by flags or in a study."""

    item_format: ItemFormat | None = None
    template: str | None = None
    separator: str | None = None
    terminator: str | None = None
    history: int | None = None
    descriptions: bool | None = None
    item_tokens: int | None = None
    prompt_tokens: int | None = None

    def completed(self, fallback: ItemFormat, chat: ChatFormat | None = None) -> PromptSpec:
        """The spec for a model that has none: the request over its item format's defaults."""
        item_format = self.item_format or ("title" if self.descriptions else fallback)
        spec = PromptSpec(item_format, SLOT, "", "\n" if item_format == "title" else "")
        if item_format == "title":
            spec = replace(spec, template=BOUGHT, separator="\n")
            if self.descriptions:
                spec = replace(spec, template=_NEXT_TITLE, item_tokens=_TOKENS_WITH_DESCRIPTION)
            if chat and self.template is None:
                spec = replace(spec, template=chat.wrap(_QUESTION), terminator=chat.end_of_turn)
        return replace(spec, **{k: value for k, value in asdict(self).items() if value is not None})

    def check(self, stored: PromptSpec, model: object) -> None:
        """Refuse a request that contradicts the spec that a model was built with."""
        for key, asked in asdict(self).items():
            if asked is not None and asked != getattr(stored, key):
                flag = "--" + key.replace("_", "-")
                raise UserError(
                    f"{model} was built with {flag} {getattr(stored, key)!r}, not {asked!r}. "
                    "Leave the flag out, or build another model."
                )
