"""Prompts that a test file gives each case as chat messages, written as OpenOneRec writes them."""

from collections.abc import Iterable
from dataclasses import dataclass

from edge_rec.core.errors import UserError
from edge_rec.data.code_text import CODE_START, CODE_TOKEN
from edge_rec.data.dataset import Messages
from edge_rec.prompts.chat import ChatFormat
from edge_rec.prompts.encoding import Tokenizer, continuing, from_start

_NO_THOUGHTS = "/no_think"


def prompt_text(messages: Messages, chat: ChatFormat | None) -> str:
    """Return the messages in the chat template, without thinking, up to the answer's first code."""
    if not chat:
        raise UserError(
            "The cases' prompts are chat messages, and the model has no chat template. Write the "
            "prompt out with --template, or give one as --prompt-example."
        )
    text = chat.render(messages)
    if "enable_thinking" in chat.source and _NO_THOUGHTS not in text:
        *earlier, (role, request) = messages
        text = chat.render([*earlier, (role, request + _NO_THOUGHTS)])
    return text + CODE_START * (CODE_START in text)


@dataclass(frozen=True)
class OwnPrompts:
    """Joins prompts from pieces that were tokenized once, so serving needs no tokenizer."""

    chat: ChatFormat | None
    openings: dict[str, list[int]]
    pieces: dict[str, list[int]]
    """The code tokens, and the texts between and after them."""
    longest: int

    @classmethod
    def of(cls, prompts: Iterable[Messages], tokenizer: Tokenizer) -> "OwnPrompts":
        chat, vocabulary, longest = tokenizer.chat, tokenizer.vocabulary, 0
        openings, pieces = dict[str, list[int]](), dict[str, list[int]]()
        for messages in prompts:
            opening, *rest = CODE_TOKEN.split(prompt_text(messages, chat))
            if opening not in openings:
                openings[opening] = from_start(opening, tokenizer)
            pieces |= {code: [vocabulary[code]] for code in rest[::2] if code in vocabulary}
            if new := [*set(rest).difference(pieces)]:
                pieces |= zip(new, continuing(rest[0], new, tokenizer, control=True), strict=True)
            longest = max(longest, len(openings[opening]) + sum(len(pieces[p]) for p in rest))
        return cls(chat, openings, pieces, longest)

    def tokens(self, messages: Messages) -> list[int]:
        opening, *rest = CODE_TOKEN.split(prompt_text(messages, self.chat))
        return self.openings[opening] + [token for piece in rest for token in self.pieces[piece]]
