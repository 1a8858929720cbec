"""A model's chat template, applied to one request."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from edge_rec.core.errors import UserError

_REPLY = "\ue000"
_TODAY = datetime(2024, 7, 26)
"""A template is told this date, Llama 3's default, since the real one would change scores."""
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_OPEN_THOUGHT = re.compile(r"<think>\s*$")
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class ChatFormat:
    source: str
    """The template, in Jinja."""
    bos: str
    eos: str

    def wrap(self, request: str) -> str:
        """Return a user's turn, and the opening of the assistant's."""
        asked = self.render([("user", request)])
        answered = self.render([("user", request), ("assistant", _REPLY)])
        if _OPEN_THOUGHT.search(asked):  # What follows would be a thought, and not the answer.
            before = answered.partition(_REPLY)[0]
            return f"{before}\n</think>\n\n" if _OPEN_THOUGHT.search(before) else before
        # Llama 2's template puts a space before the reply, but not at the end of its prompt.
        return asked + " " * answered.startswith(f"{asked} {_REPLY}")

    @property
    def end_of_turn(self) -> str:
        finished = self.render([("user", "?"), ("assistant", _REPLY)])
        after = finished.partition(_REPLY)[2].strip()
        marker = _MARKER.search(after)
        return after[: marker.end()] if marker else after or self.eos

    def render(self, turns: Sequence[tuple[str, str]]) -> str:
        """Return the turns, and after a user's the opening of the assistant's."""

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        try:
            return _compiled(self.source).render(
                strftime_now=_TODAY.strftime,
                messages=[{"role": role, "content": content} for role, content in turns],
                add_generation_prompt=turns[-1][0] == "user",
                enable_thinking=False,
                bos_token=self.bos,
                eos_token=self.eos,
                raise_exception=refuse,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise UserError(
                f"The model's chat template cannot be applied ({error}). Write the whole prompt "
                "out with --template, or for a list with --list-template."
            ) from error


@cache
def _compiled(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # transformers' {% generation %} only marks what the assistant says.
    return environment.from_string(
        _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    )
