"""A model's chat template, applied to one request."""

from dataclasses import dataclass
from typing import NoReturn

from edge_rec.core.errors import UserError

_REPLY = "\ue000"


@dataclass(frozen=True)
class ChatFormat:
    source: str
    """The template, in Jinja."""
    bos: str
    eos: str

    def wrap(self, request: str) -> str:
        """A user's turn, and the opening of the assistant's."""
        asked = self._render([("user", request)])
        answered = self._render([("user", request), ("assistant", _REPLY)])
        # Llama 2's template puts a space before the reply, but not at the end of its prompt.
        return asked + " " * answered.startswith(f"{asked} {_REPLY}")

    @property
    def end_of_turn(self) -> str:
        finished = self._render([("user", "?"), ("assistant", _REPLY)])
        return finished.partition(_REPLY)[2].strip() or self.eos

    def _render(self, turns: list[tuple[str, str]]) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            # No clock is offered: a template that printed today's date would change the scores.
            return environment.from_string(self.source).render(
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
