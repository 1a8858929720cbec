"""The one error that users are meant to see."""

import importlib.util
from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Something the user can mend. The message names the cause and, where known, the remedy."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, or nothing if none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require_build_extra(job: str, *packages: str) -> None:
    """Refuse a workstation job in a device install, before anything imports torch."""
    needed = packages or ("torch", "transformers")
    missing = [name for name in needed if not importlib.util.find_spec(name)]
    if missing:
        raise UserError(
            f"{job} needs {' and '.join(missing)}, which the base install leaves out.\n"
            "Install the `build` extra: pip install 'edge-rec[build]' "
            "(from a checkout: pip install '.[build]')."
        )
