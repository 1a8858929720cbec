"""Split a model's answer into the lists that it holds, without looking at a catalogue."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from edge_rec.lists.titles import ASCII_PUNCTUATION, YEAR

PLAIN = "plain"

_TAG = r"(?:\w+:)?(?:think|thinking|thoughts?|reasoning|analysis|scratchpad)"
_OPENING = rf"<{_TAG}>|\[think\]|◁think▷|<\|begin_of_thought\|>|<\|channel\|?>(?:analysis|thought)"
_CLOSING = (
    rf"</{_TAG}>|\[/think\]|◁/think▷|<\|end_of_thought\|>|<channel\|>"
    r"|<\|channel\|>final<\|message\|>|assistantfinal"
)
_THOUGHTS = re.compile(rf"(?:{_OPENING}).*?(?:{_CLOSING}|\Z)", re.IGNORECASE | re.DOTALL)
_END_OF_THOUGHTS = re.compile(_CLOSING, re.IGNORECASE)
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\0\u200b\ufeff]")
_ODD_SPACE = re.compile(r"[^\S\n\r]{32,}|[^\S\n\r\t]")
"""A long run counts as one space, since patterns that backtrack over it take quadratic time."""
_WRAPPERS = re.compile(r"</?(?:answer|output|[ou]l)>|</s>\s*\Z|<\|\w+\|>|</li>|<br ?/?>")

_NUMBERED = re.compile(
    r"[\s>#*_\[-]*(?:(?:rank|no\.|top|pick|recommendation|movie|item) ?#?(?=\d+[.):])|第)?"
    r"[(#]?(\d{1,3})(?:[.):\]](?!\d)|[、\t]|[位名][: ]|\ufe0f?\u20e3|\s+[-–—]\s|(?<=#\d) "
    r"|(?<=#\d\d) )(?:[*_]+(?=\s))?\s*(.*)",
    re.IGNORECASE,
)
_BARE_NUMBER = re.compile(r"(\d{1,3})[ ,]\s*(.*)")
_BULLETED = re.compile(
    r"(\s*)(?:[-*+–—]\s+|(?:[•·▪・●①-⑳]|[一二三四五六七八九十]{1,2}、)\s*|<li>)(.*)"
)
_TABLE_RULE = re.compile(r"[\s|:]*-[\s|:-]*")
_LITERAL = re.compile(r"""(?:^|[:=])[ \t]*(\[\s*[\[{"']|\{\s*["'])""", re.MULTILINE)
_TITLE_KEYS = ("title", "name", "movie|film|item|product|game|book|song|recommend")
_MOST_LITERALS = 200

_ROLES = {
    "aside": r"(?:^\W*|\b(?:to|would|should) )(?:avoid|skip)\b|rejected|(?:\bnot|n't) recommend"
    r"|不推[荐薦]|避免",
    "final": r"\bfinal\b",
    "extra": r"\b(?:other|more|additional|also|bonus|honou?rable)\b.{0,30}$",
    "answer": r"recommend|suggest|based on|here (?:are|is)|\b(?:picks|answer|enjoy|try|next|top)\b"
    r"|推[荐薦]|お(?:すす|勧)め",
}
_THINKING = re.compile(
    r"history|\b(?:seen|watched|rated|liked|bought|purchased|played|reasoning|thinking|thoughts"
    r"|analysis|candidates|ideas|options|brainstorm\w*|consider\w*)\b|历史|[看买读]过|履歴"
)
_RECAP = re.compile(r"here (?:are|is) .{0,30}(?:history|you(?:'ve| have)? (?:seen|watched|bought))")


@dataclass(eq=False)
class Block:
    """Holds one run of entries that are written in one style, and the line that announces it."""

    style: str
    heading: str
    entries: list[str] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)

    @property
    def role(self) -> str | None:
        """Return what the heading says that the list is: aside, final, extra or answer."""
        heading = self.heading[-200:].lower().replace("_", " ")
        role = next((role for role, cue in _ROLES.items() if re.search(cue, heading)), None)
        is_recap = _RECAP.search(heading) and not re.search("recommend|suggest|based on", heading)
        return "aside" if is_recap or (not role and _THINKING.search(heading)) else role


def without_thoughts(text: str) -> str:
    """Drop a reasoning model's thoughts, of which the opening or the closing tag may be missing."""
    return _END_OF_THOUGHTS.split(_THOUGHTS.sub("\n", text))[-1]


def blocks_in(text: str) -> list[Block]:
    """Return the JSON or Python lists of an answer, then its tables, lists and plain lines."""
    text = _ODD_SPACE.sub(" ", _INVISIBLE.sub("", without_thoughts(text)))
    text = _WRAPPERS.sub("\n", text.translate(ASCII_PUNCTUATION))
    literals, text = _literal_blocks(text)
    lines = [line for line in text.splitlines() if line.strip() and "```" not in line]
    if sum(bool(_NUMBERED.fullmatch(line)) for line in lines) < 2:
        lines = [part for line in lines for part in _split_numbered(line)]
    blocks = [block for block in literals + _line_blocks(lines) if block.entries]
    for block in blocks:
        if block.numbers == [*range(len(block.entries), 0, -1)]:  # It counts down to the best.
            block.entries.reverse()
    return blocks


def has_whole_list(text: str, k: int) -> bool:
    """Tell whether a model that has written this much has listed `k` entries."""
    blocks = [block for block in blocks_in(text) if block.role != "aside"]
    marked = [block for block in blocks if block.style != PLAIN]
    return any(len(block.entries) >= k for block in marked or blocks)


def _line_blocks(lines: list[str]) -> list[Block]:
    reader, columns = _LineReader(), list[str]()
    for line, following, match in zip(lines, [*lines[1:], ""], _numbering(lines), strict=False):
        if _is_table_rule(line):
            continue
        if "|" in line and _is_table_rule(following):
            columns = _cells(line)
            reader.start("table")
        elif "|" in line and columns:
            reader.add("table", _entry_of(dict(zip(columns, _cells(line), strict=False))) or "")
        elif match:
            reader.add_numbered(int(match[1]), match[2], _indent(line))
        elif bullet := _BULLETED.fullmatch(line):
            reader.add(f"bulleted {len(bullet[1])}", bullet[2])
        else:
            reader.add_plain(line)
    return reader.blocks


class _LineReader:
    """Gathers lines into blocks. One block of each style is open, since lists may be nested."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._open: dict[str, Block] = {}
        self._heading = ""

    def start(self, style: str) -> Block:
        self.blocks.append(block := Block(style, self._heading))
        self._open[style] = block
        return block

    def add(self, style: str, entry: str) -> Block:
        block = self._open.get(style) or self.start(style)
        block.entries += [entry.strip()] if entry.strip() else []
        return block

    def add_numbered(self, number: int, entry: str, indent: int) -> None:
        style = f"numbered {indent // 3}"
        if style not in self._open:  # An answer's first line has often lost its indentation.
            continued = (b.style for b in self._open.values() if b.numbers[-1:] == [number - 1])
            style = next(continued, style)
        before = self._open[style].numbers if style in self._open else []
        if number == 2 and [(b.style, len(b.entries)) for b in self.blocks[:2]] == [(PLAIN, 1)]:
            self._heading = ""
            self.add(style, self.blocks[0].entries.pop())  # The prompt ended with "1.".
        counts_down = before[-1:] == [2] and before[0] == len(before) + 1
        is_all_ones = before[-1:] == [1] and not self._heading
        if number <= 1 and before[-1:] != [0] and not counts_down and not is_all_ones:
            self.start(style)
        self.add(style, entry).numbers.append(number)
        self._heading = ""

    def add_plain(self, line: str) -> None:
        announces = line.rstrip(" *_").endswith(":") or re.match("#+ ", line)
        if not announces:
            self._heading = self._heading if PLAIN in self._open else ""
            self.add(PLAIN, line)
        if not _indent(line):
            self._heading = line
            self._open = {s: b for s, b in self._open.items() if not s.startswith("bulleted")}
        if announces:
            self.start(PLAIN)


def _numbering(lines: list[str]) -> list[re.Match[str] | None]:
    """Match the numbered lines. "(4) Spare Batteries" is a title unless the numbers count up."""
    for pattern in (_NUMBERED, _BARE_NUMBER):
        matches = [pattern.fullmatch(line) for line in lines]
        numbers = [int(match[1]) for match in matches if match]
        counts_up = not {*numbers}.isdisjoint(number + 1 for number in numbers)
        if (1 in numbers or counts_up) if pattern is _NUMBERED else numbers[:3] == [1, 2, 3]:
            return matches
    return [None] * len(lines)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_table_rule(line: str) -> bool:
    return "|" in line and bool(_TABLE_RULE.fullmatch(line))


def _cells(row: str) -> list[str]:
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", row.strip().strip("|"))]


def _split_numbered(line: str) -> list[str]:
    """Split "Try: 1. A 2. B" into a line for the lead-in and one for each entry."""
    starts, mark = list[int](), ""
    for marker in re.finditer(r"(?<![^\s,;])[*\[(]*(\d{1,2})([.)\]])\**\s", line):
        if int(marker[1]) == len(starts) + 1 and marker[2] == (mark := mark or marker[2]):
            starts.append(marker.start())
    if len(starts) < 2 and not (starts and line[: starts[0]].rstrip().endswith(":")):
        return [line]
    parts = (line[start:end] for start, end in zip([0, *starts], [*starts, None], strict=True))
    return [part for part in parts if part.strip()]


def _literal_blocks(text: str) -> tuple[list[Block], str]:
    """Return the lists in JSON or Python literals, and the text around those."""
    blocks, objects, around, at = list[Block](), list[str](), "", 0
    for _ in range(_MOST_LITERALS):
        if not (opening := _LITERAL.search(text, at)):
            break
        around += text[at : opening.start(1)]
        value, length = _decode(text[opening.start(1) :])
        at = opening.start(1) + length
        around += "" if length else text[at]
        at += not length
        found = list(_lists_in(value, around.rstrip().rpartition("\n")[2]))
        blocks += found
        if not found and (entry := _entry_of(value)):  # JSON Lines has an object for each entry.
            objects.append(entry)
    return [*blocks, Block("literal", "", objects)], around + text[at:]


def _decode(text: str) -> tuple[object, int]:
    """Return the literal that a text begins with and its length, which is 0 if there is none."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder(strict=False).raw_decode(text)
    python = text[: text.rfind("]" if text[0] == "[" else "}") + 1]
    cut = text[: text.rfind("',") + 1] + "]"
    for source, length in ((python, len(python)), (cut, len(text))):
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return ast.literal_eval(source), length
    from pydantic_core import from_json  # Only JSON that a token limit has cut needs it.

    with suppress(ValueError, TypeError):
        return from_json(text, allow_partial=True), len(text)
    return None, 0


def _lists_in(value: object, heading: str) -> Iterator[Block]:
    if isinstance(value, dict) and value and all(str(key).isdigit() for key in value):
        value = list(value.values())
    if isinstance(value, list):
        yield Block("literal", heading, [entry for each in value if (entry := _entry_of(each))])
    elif isinstance(value, dict) and not any("title" in str(key).lower() for key in value):
        for key, inner in value.items():
            yield from _lists_in(inner, str(key))
    elif isinstance(value, dict):  # Its own title may be an item's, or that of the whole list.
        for key, inner in value.items():
            if re.search(f"{_TITLE_KEYS[0]}|{_TITLE_KEYS[2]}|list", str(key).lower()):
                yield from _lists_in(inner, str(key))


def _entry_of(value: object) -> str | None:
    """Return the title that a string, a JSON object or a table's row gives, with its year."""
    if isinstance(value, list | tuple):
        value = {"year" if re.fullmatch(YEAR, str(v)) else n: v for n, v in enumerate(value)}
    if not isinstance(value, dict):
        return value if isinstance(value, str) else None
    fields = {str(key).lower(): each for key, each in value.items()}
    texts = {k: v for k, v in fields.items() if isinstance(v, str | dict) and v}
    named = (
        each
        for pattern in _TITLE_KEYS
        for key, each in texts.items()
        if re.search(pattern, key) and not re.search(r"id\b|reason|because|similar", key)
    )
    unnamed = (each for each in texts.values() if not re.fullmatch(r"[\d\W]*", str(each)))
    title = _entry_of(next(named, None) or next(unnamed, None))
    dates = (str(each) for key, each in fields.items() if re.search("year|release", key))
    year = re.search(YEAR, " ".join(dates))
    return f"{title} ({year[0]})" if title and year and f"({year[0]})" not in title else title
