"""Finding the entries of a list in a model's free text."""

import json
import re
from collections.abc import Iterator

_NUMBERED = re.compile(r"[\s>#*_-]*[(#]?\d{1,2}(?:[.):](?!\d)|\s+[-–—]\s)[*_]*\s*(.*)")
_FIRST_NUMBER = re.compile(r"\D*0?1\D")
_BULLETED = re.compile(r"\s*(?:[-*+–—]\s+|[•·▪]\s*)(.*)")
_MARKED = re.compile(r'\*\*(.+?)\*\*|__(.+?)__|\*(.+?)\*|"(.+?)"|“(.+?)”|`(.+?)`|\[(.+?)\]\(')
_COMMENT = re.compile(r":\s|\s[-–—]\s|\s\(")
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_DECORATION = " \t*_`\"'“”‘’«»"
_TITLE_KEYS = ("title", "name", "item", "product")


def entries(text: str) -> list[str]:
    """A list's entries, in order, without the talk around it.

    JSON is preferred, then numbered lines (any bullets under them are comments), then bullets.
    A text with none of these has an entry on each line, except those that announce something.
    """
    if found := _from_json(text):
        return found
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("```")]
    if len(lines) == 1:
        lines = _unrolled(lines[0])
    numbered, bulleted = ([*filter(None, map(p.fullmatch, lines))] for p in (_NUMBERED, _BULLETED))
    # Among plain lines, "(4) Spare Batteries" is a title: a list's numbers start at 1.
    if marked := numbered if numbered and _FIRST_NUMBER.match(numbered[0][0]) else bulleted:
        return [entry for match in marked if (entry := match[1].strip())]
    return [line.strip() for line in lines if not line.rstrip().endswith(":")]


def readings(entry: str) -> Iterator[tuple[str, bool]]:
    """What an entry may mean as a title, likeliest first, and whether that is a guess."""
    yield entry, False
    yield entry.strip(_DECORATION), False
    yield entry.rstrip(".,;").strip(_DECORATION), False
    if marked := _MARKED.match(entry):
        yield next(filter(None, marked.groups())).rstrip(":"), False
    # "Halo: Reach" may be Halo with a comment, or a title that the catalogue lacks.
    for comment in reversed(list(_COMMENT.finditer(entry))):
        yield entry[: comment.start()].strip(_DECORATION), True


def _unrolled(line: str) -> list[str]:
    """ "1. A 2. B" as a line for each entry."""
    starts: list[int] = []
    for marker in re.finditer(r"(?<!\S)(\d{1,2})[.)]\s", line):
        if int(marker[1]) == len(starts) + 1:
            starts.append(marker.start())
    ends = [*starts[1:], len(line)]
    return [line[start:end] for start, end in zip(starts, ends, strict=False)] or [line]


def _from_json(text: str) -> list[str]:
    opening = re.search(r'(?:^|:)\s*(\[)\s*["{]', text, re.MULTILINE)
    if not opening:
        return []
    rest = text[opening.start(1) :]
    try:
        array = json.JSONDecoder(strict=False).raw_decode(rest)[0]
    except (ValueError, RecursionError):
        return _from_cut_json(rest)
    return [title for element in array if (title := _title_of(element))]


def _title_of(element: object) -> str | None:
    if isinstance(element, dict):
        fields = {key.lower(): value for key, value in element.items()}
        element = next((fields[key] for key in _TITLE_KEYS if key in fields), None)
    return element if isinstance(element, str) else None


def _from_cut_json(text: str) -> list[str]:
    """The whole strings of an array that a token limit ended early."""
    keyed = rf'"(?:{"|".join(_TITLE_KEYS)})"\s*:\s*({_STRING})'
    pattern = keyed if re.match(r"\[\s*\{", text) else _STRING
    try:
        return [json.loads(found) for found in re.findall(pattern, text, re.IGNORECASE)]
    except ValueError:
        return []
