"""A prompt is pieces of token ids, joined.

The pieces are made once, by the checkpoint's tokenizer, and travel in the GGUF file. So
training, calibration and the device see the same ids, whatever their tokenizers would do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from edge_rec.core.errors import UserError
from edge_rec.prompts.catalog import Catalog
from edge_rec.prompts.spec import PromptSpec


@dataclass(frozen=True)
class Pieces:
    """The token ids of a spec's fixed texts. `opening` includes the BOS token, if any."""

    opening: list[int]
    separator: list[int]
    closing: list[int]
    terminator: list[int]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    items: list[int]
    """The catalogue numbers of the items that it holds."""
    dropped: int
    """How many of the spec's `history` items did not fit the context."""


@dataclass(frozen=True, eq=False)
class Prompter:
    spec: PromptSpec
    pieces: Pieces
    catalog: Catalog
    context: int
    """The most tokens that a prompt and its answer may take together."""

    def __post_init__(self) -> None:
        if self._longest_path - len(self.pieces.terminator) > self._room:
            item = self.catalog.ids[int(self.catalog.paths.lengths.argmax())]
            raise UserError(
                f"The model's context of {self.context} tokens cannot hold the template "
                f"({self._fixed} tokens) with item {item!r} ({self._longest_path} tokens) as both "
                "history and answer. Shorten them, or use a model with a longer context."
            )

    @cached_property
    def _longest_path(self) -> int:
        return int(self.catalog.paths.lengths.max())

    @property
    def _fixed(self) -> int:
        return len(self.pieces.opening) + len(self.pieces.closing)

    @property
    def _room(self) -> int:
        """The tokens left for a history."""
        return self.context - self._fixed - self._longest_path

    @property
    def longest_prompt(self) -> int:
        full = self.spec.history * (self._longest_path + len(self.pieces.separator))
        return self._fixed + min(full, self._room)

    @property
    def longest_sequence(self) -> int:
        return self.longest_prompt + self._longest_path

    def mention(self, item: int) -> list[int]:
        """An item as a history shows it."""
        path = self.catalog.paths[item]
        return path[: len(path) - len(self.pieces.terminator)]

    def prompt(self, history: Sequence[int], limit: int | None = None) -> Prompt:
        """The prompt for a history of catalogue numbers, oldest first.

        The oldest whole items are dropped until any answer fits the context, and the prompt
        fits `limit` tokens. The newest item always stays.
        """
        recent = list(history[-self.spec.history :])
        room = self._room if limit is None else min(self._room, limit - self._fixed)
        body = self.mention(recent[-1])
        kept = 1
        for item in reversed(recent[:-1]):
            longer = self.mention(item) + self.pieces.separator + body
            if len(longer) > room:
                break
            body, kept = longer, kept + 1
        tokens = self.pieces.opening + body + self.pieces.closing
        return Prompt(tokens, recent[-kept:], len(recent) - kept)
