"""How an option appears to users. It is apart from `settings`, so serving never loads pydantic."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    """An option's help and appearance, given in its `Annotated` type."""

    help: str
    metavar: str | None = None
    panel: str | None = None
    """The group of `--help` that lists the option."""
    shown_default: str | None = None
    """What a default of None stands for."""
    multiline: bool = False
    """Whether \\n on the command line stands for a new line."""
    label: str | None = None
    """The option's part of a variant's name, if that is not the option's own name."""
    negatable: bool = False
    """Whether the switch has a --no- form, to override what a file records."""


def flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")
