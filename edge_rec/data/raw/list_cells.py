"""Reads cells that list several items, and gives each of those items a row of its own."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from edge_rec.data.raw.columns import normalize_name
from edge_rec.data.raw.log_columns import ITEM_NAMES, LOG_TITLE_NAMES, QUANTITY_NAMES, TIME_NAMES
from edge_rec.data.raw.table import RawTable, Rows
from edge_rec.data.text import parse_literal

_SAMPLE_ROWS = 2000
_BRACKETS = "[]"
"""Stands for the separator of a column of printed lists, such as [3, 4] or {3,4}."""
_PRINTED = re.compile(r"\s*(\[.*\]|\{.*\}|\(.*\))\s*", re.DOTALL)
_LIST_NAME = re.compile(r"(s|list|seq|sequence|basket)$|^hist")
_GROUPED_NUMBER = re.compile(r"\d{1,3}([, ]\d{3}){1,2}")
_TIME = re.compile(r"\d+(\.\d+)?|\d{4}-\d\d-\d\d.*")
_IMPRESSION = re.compile(r"(N\d+)-([01])")
"""MIND lists the news that was shown, with a 1 after each that was clicked."""
_FIELDS = ((*ITEM_NAMES, "id"), TIME_NAMES, QUANTITY_NAMES, (*LOG_TITLE_NAMES, "name"))


def split_list(cell: object) -> list[Any] | None:
    """Split a list, a printed one, or ids between separators. One that is cut short gives None."""
    if isinstance(cell, list | tuple):
        return list(cell)
    if not isinstance(cell, str):
        return [] if cell is None else [cell]
    if ("," in cell or ":" in cell) and cell.lstrip().startswith("["):
        parsed = parse_literal(cell)
        if isinstance(parsed, list):
            return None if ... in parsed else parsed
    if "..." in cell or cell.count("[") != cell.count("]"):
        return None
    words = re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,;|\[\]{}()'"]+)""", cell)
    return ["".join(word) for word in words]


def _split(cell: object, separator: str | None) -> list[Any]:
    if separator == _BRACKETS or isinstance(cell, list | tuple):
        return split_list(cell) or []
    if not separator or not isinstance(cell, str):
        return [cell]
    parts = cell.split() if separator == " " else cell.split(separator)
    return [part.strip() for part in parts if part.strip()]


def _find_separator(name: str, cells: list[tuple[str, str]]) -> str | None:
    """Return the separator in a sample of (user, cell), or None if each cell is one item."""
    if 2 * sum(bool(_PRINTED.fullmatch(cell)) for _, cell in cells) > len(cells):
        return _BRACKETS
    counts = {mark: sum(mark in cell for _, cell in cells) for mark in "|;, "}
    separator = next(mark for mark in counts if 2 * counts[mark] >= max(counts.values()))
    lists = [items for _, cell in cells if len(items := _split(cell, separator)) > 1]
    if not lists:
        return None
    users_of = defaultdict(set)
    for user, cell in cells:
        users_of[cell].add(user)
    several = [cell for _, cell in cells if len(_split(cell, separator)) > 1]
    # A name or a composite id is one of a user's many, and other users have it too.
    if len(set(cells)) > len({user for user, _ in cells}) and (
        2 * sum(len(users_of[cell]) > 1 for cell in several) > len(several)
        or all(map(_GROUPED_NUMBER.fullmatch, several))
    ):
        return None
    words = list(chain.from_iterable(lists))
    anywhere = {items[0] for items in lists} & {word for items in lists for word in items[1:]}
    interchangeable = 2 * sum(word in anywhere for word in words) >= len(words)
    is_named = bool(_LIST_NAME.search(normalize_name(name)))
    if all(re.search(r"\d", word) and " " not in word for word in words):
        shapes = {re.sub(r"\d+", "0", word) for word in words}
        if max(map(len, lists)) > 2:
            alike = len(shapes) == 1 or len({*map(len, words)}) == 1
        else:  # Two bare numbers may be one id.
            alike = len(shapes) == 1 and shapes != {"0"}
        is_list = is_named or interchangeable or alike or users_of.keys() >= set(words)
    elif 10 * len(lists) < len(cells):
        is_list = False
    elif separator == " ":
        is_list = name.endswith("_seq") or (is_named and interchangeable)
    else:
        is_list = is_named or interchangeable
    return separator if is_list else None


def _are_histories(rows: list[tuple[str, list[Any]]]) -> bool:
    """Tell whether a user's later lists restate the earlier ones, as baskets would not."""
    first: dict[str, list[Any]] = {}
    restating = [
        all(a == b for a, b in zip(earlier, items, strict=False))
        for user, items in rows
        if items and (earlier := first.setdefault(user, items)) is not items
    ]
    return sum(restating) > 0.9 * len(restating)


def _parallel(cell: object, count: int, separator: str | None, pattern: Any = None) -> list[Any]:
    """Return a value for each of `count` items, from a cell that may list them in parallel."""
    values = _split(cell, separator)
    fits = not (pattern and isinstance(cell, str)) or all(pattern.fullmatch(str(v)) for v in values)
    return values if len(values) == count and fits else [cell] * count


def _fields(record: dict[str, Any], defaults: Sequence[Any]) -> list[Any]:
    """Return the item, time, quantity and title of a record inside a list."""
    values = {normalize_name(str(key)): value for key, value in record.items()}
    return [
        next((values[name] for name in names if name in values), default)
        for names, default in zip(_FIELDS, defaults, strict=True)
    ]


def one_item_a_row(table: RawTable, named_separator: str | None) -> RawTable:
    """Return a log's table with its list cells spread over rows, in the order of each list."""
    sample = list(islice(table.rows, _SAMPLE_ROWS))
    rows, columns = chain(sample, table.rows), list(table.columns)
    texts = [(str(row[0]), row[1].strip()) for _, row in sample if isinstance(row[1], str)]
    if named_separator is None:
        separator = _find_separator(str(columns[1]), [pair for pair in texts if pair[1]])
    else:
        separator = None if named_separator.lower() == "none" else named_separator
    if not separator and not any(isinstance(row[1], list | dict) for _, row in sample):
        return replace(table, rows=rows)
    lists = [(str(row[0]), _split(row[1], separator)) for _, row in sample]
    records = (item for _, items in lists for item in items if isinstance(item, dict))
    keys = {normalize_name(str(key)): str(key) for key in next(records, ())}
    for place, names in zip((2, 4, 5), _FIELDS[1:], strict=True):
        columns[place] = next((keys[name] for name in names if name in keys), columns[place])
    spread = _spread(rows, separator, histories=not columns[7] and _are_histories(lists))
    kind = f"{table.format}, with lists of items"
    return replace(table, format=kind, columns=columns, rows=spread, has_lists=True)


def _spread(rows: Rows, separator: str | None, *, histories: bool) -> Rows:
    longest: dict[str, list[Any]] = {}
    for line, (user, cell, time, clock, quantity, title, *rest) in rows:
        items, known = _split(cell, separator) or [None], 0
        if histories:
            earlier = longest.get(str(user), [])
            known = len(earlier) if earlier[: len(items)] == items[: len(earlier)] else 0
            longest[str(user)] = max(earlier, items, key=len)
        titles = _split(title, separator if separator != " " else None)
        values = zip(
            items,
            _parallel(time, len(items), separator, _TIME),
            _parallel(quantity, len(items), separator),
            titles if len(titles) == len(items) else [None] * len(items),
            strict=True,
        )
        for own in islice(values, known, None):
            is_record = isinstance(own[0], dict)
            item, when, count, name = _fields(own[0], (None, *own[1:])) if is_record else own
            shown = _IMPRESSION.fullmatch(item) if isinstance(item, str) else None
            if not shown or shown[2] == "1":
                yield line, (user, shown[1] if shown else item, when, clock, count, name, *rest)
