"""Define the errors that users are meant to see, and the helpers that word them."""

import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import NoReturn

_NO_ROOM = re.compile(r"No space left|quota exceeded|File too large|\d+ requested and \d+ written")


class UserError(Exception):
    """The user can fix this error. Its message names the cause and, where known, the remedy."""


class ModelError(UserError):
    """A loaded model has failed, through no fault of the request."""


_abort_handlers: list[Callable[[str], NoReturn]] = []


def on_abort(handler: Callable[[str], NoReturn]) -> None:
    """Call `handler` with the cause when a check inside ggml or llama.cpp fails.

    Nothing can be raised from there, so it has to end the process. Otherwise ggml does.
    """
    _abort_handlers[:] = [handler]


def aborting(cause: str) -> None:
    for handler in _abort_handlers:
        handler(cause)
    print(cause, file=sys.stderr)


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write {path}: {error.strerror} ({error.filename}).")


def is_disk_full(error: Exception) -> bool:
    """numpy, safetensors and rsync report a full disk in words only."""
    return bool(_NO_ROOM.search(str(error)))


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not is_disk_full(error):
            raise
        raise UserError(
            f"Cannot write {path}: the disk is full, or a quota is used up. Free some space, or "
            "name an output on another disk. Where it can, the same command resumes."
        ) from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest choice, or nothing if none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require_extra(extra: str, job: str, *packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UserError(
            f"{job} needs {' and '.join(missing)}, which the base install leaves out.\n"
            f"Install the `{extra}` extra: pip install 'edge-rec[{extra}]' "
            f"(from a checkout: pip install '.[{extra}]')."
        )


def require_build_extra(job: str, *packages: str) -> None:
    """Refuse a workstation job in a device install, before anything imports torch."""
    require_extra("build", job, *packages or ("torch", "transformers"))
