"""Cleans titles and descriptions once, as they are read."""

import ast
import html
import json
import re
import unicodedata
import warnings
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

# Only tags that scraped shop pages hold: `<s>` or `<3` in a title is its author's text.
_TAGS = re.compile(
    r"</?(?:a|b|i|u|p|br|hr|em|strong|span|div|font|img|ul|ol|li|h[1-6]|sup|sub|table|tr|td)"
    r"(?:\s+[\w-]+\s*=[^<>]*)?\s*/?>"
    r"|<(?:span|div|a|img)\s+[\w-]+=[^<>]*$",  # Amazon's scraper cut some titles inside a tag.
    re.IGNORECASE,
)
# The semicolon is required, or "Cut&copy" would lose its last word.
_ENTITIES = re.compile(r"&#?\w+;")
_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufeff\u200b]")
_PRINTED_LIST = re.compile(r"""\[(['"].*['"])?\]""")


def clean(text: str) -> str:
    """Return one line of plain text, without HTML, control characters or stray space."""
    text = _TAGS.sub(" ", text)
    for _ in range(2):  # Scraped text is often escaped twice: "&amp;amp;".
        text = _ENTITIES.sub(lambda entity: html.unescape(entity[0]), text)
    return unicodedata.normalize("NFC", " ".join(_UNPRINTABLE.sub(" ", text).split()))


def parse_literal(line: str) -> Any:
    """Parse JSON, or a Python literal as in Amazon's 2014 files, or else return None."""
    with suppress(ValueError):
        return from_json(line)  # Several times faster than the standard library, but stricter.
    line = line.strip().lstrip("\ufeff").removesuffix(",")
    with suppress(ValueError, RecursionError):
        return json.loads(line, strict=False)
    with (
        suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError),
        warnings.catch_warnings(action="ignore"),  # Of escapes that Python has since dropped.
    ):
        return ast.literal_eval(line)
    return None


def field_text(value: object) -> str:
    """Clean a field, which Amazon's files give as a string, a list, a number or nothing."""
    if isinstance(value, str) and _PRINTED_LIST.fullmatch(value):
        listed = parse_literal(value)
        value = listed if isinstance(listed, list) else value
    parts = value if isinstance(value, list) else [value]
    # NaN, the one value that differs from itself, is pandas' way to write nothing.
    return clean(" ".join(str(part) for part in parts if part is not None and part == part))
