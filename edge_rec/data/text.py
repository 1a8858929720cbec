"""Cleaning of titles and descriptions, done once, as they are read."""

import html
import re
import unicodedata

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


def clean(text: str) -> str:
    """One line of plain text: no HTML tags or entities, control characters or stray space."""
    text = _TAGS.sub(" ", text)
    for _ in range(2):  # Scraped text is often escaped twice: "&amp;amp;".
        text = _ENTITIES.sub(lambda entity: html.unescape(entity[0]), text)
    return unicodedata.normalize("NFC", " ".join(_UNPRINTABLE.sub(" ", text).split()))


def field_text(value: object) -> str:
    """Amazon's files give a text as a string, a list of paragraphs, a number or nothing."""
    parts = value if isinstance(value, list) else [value]
    # NaN, the one value that differs from itself, is pandas' way to write nothing.
    return clean(" ".join(str(part) for part in parts if part is not None and part == part))
