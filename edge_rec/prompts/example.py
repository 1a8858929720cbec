"""Derives a template from one example of a prompt, by finding its history."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from edge_rec.core.errors import UserError
from edge_rec.core.inputs import protect
from edge_rec.core.reading import read_text
from edge_rec.data.code_text import CODE_START, codes_in
from edge_rec.prompts.spec import SLOT

CANDIDATES = "{candidates}"

_FEWEST_ITEMS = 3
"""With fewer, a history's separator cannot be told from the text before an answer."""
_ENTRY = r"""(?:'\d+\. (?:[^'\\\n]|\\.)*+'|"\d+\. (?:[^"\\\n]|\\.)*+")"""
_PRINTED_LIST = re.compile(rf"\[{_ENTRY}(?:, {_ENTRY})*+\]")
_LOGGED = re.compile(
    r"""(?:(\A)\s*|['"]content['"]: ?)(['"])((?:(?!\2)[^\\\n]|\\.)*+)\2\s*(?(1)\Z|[,}])"""
)


class Derived(NamedTuple):
    template: str
    separator: str


def template_of_codes(path: Path, prompt_end: str | None = None) -> Derived:
    """Read a prompt whose history is semantic codes. Its answer may follow, as in training.

    Without an answer, `prompt_end` replaces the white space that ends the file, if it is given.
    """
    text = _read(path)
    codes = codes_in(text)
    gaps = [text[a.end() : b.start()] for a, b in pairwise(codes)]
    if len(codes) < _FEWEST_ITEMS:
        raise UserError(
            f"{path} must be a prompt whose history has at least {_FEWEST_ITEMS} semantic codes, "
            f"such as <a_1><b_7>, and it has {len(codes)}. For titles, write a --template."
        )
    if others := [gap for gap in gaps[:-1] if gap != gaps[0]]:
        raise UserError(
            f"In {path}, both {gaps[0][:40]!r} and {others[0][:40]!r} stand between the history's "
            "items, and a prompt has one separator. Give one example, with one history."
        )
    if gaps[-1] != gaps[0]:
        closing = gaps[-1]
    else:
        closing = text[codes[-1].end() :]
        if prompt_end is not None:
            closing = closing.rstrip() + prompt_end
        if CODE_START in text and not closing.rstrip("\n").endswith(CODE_START):
            closing += CODE_START
        closing = closing.rstrip("\n") if CODE_START in text else closing
    return Derived(text[: codes[0].start()] + SLOT + closing, gaps[0])


def template_around_codes(text: str) -> Derived:
    """Return a prompt with one history in place of all from its first code to its last."""
    codes = codes_in(text)
    gaps = Counter(text[a.end() : b.start()] for a, b in pairwise(codes))
    separator = max(gaps, key=gaps.__getitem__, default="")
    return Derived(text[: codes[0].start()] + SLOT + text[codes[-1].end() :], separator)


def template_of_lists(path: Path) -> str:
    """Read a prompt that shows a history and then the candidates, each as a printed list."""
    around = _PRINTED_LIST.split(_read(path).rstrip("\n"))
    if len(around) != 3:
        raise UserError(
            f"{path} must be a prompt with two lists such as ['0. Halo', '1. Portal'], the history "
            f"and then the candidates, and it has {len(around) - 1}."
        )
    return around[0] + SLOT + around[1] + CANDIDATES + around[2]


def _read(path: Path) -> str:
    """Read a prompt. A log shows it escaped, as a Python or JSON string or a list of messages."""
    protect(path)
    if logged := _LOGGED.search(text := read_text(path)):
        if re.search(r"""['"]role['"]: ?['"](?:system|assistant)""", text[: logged.start()]):
            raise UserError(f"{path} holds several messages. Save the user's prompt alone.")
        text = logged[3]
    elif "\n" in text.strip() or "\\n" not in text:
        return text
    else:
        text = text.strip("\n")
    return text.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
