"""What every reader gives: rows of the columns asked for, and an account of the others."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Rows = Iterator[tuple[int, Sequence[Any]]]
"""A row's line number, and a value for each role. A column that is absent gives None."""

_MOST_NAMED = 20


@dataclass
class DroppedRows:
    """The rows that were dropped, under their reasons."""

    counts: Counter[str] = field(default_factory=Counter)
    lines: dict[str, list[int]] = field(default_factory=dict)
    """The first lines of each kind of faulty row."""

    values: dict[str, str] = field(default_factory=dict)
    """For some kinds: a value that was at fault, and what to do if it is sound."""

    def fault(self, reason: str, *lines: int, count: int | None = None) -> None:
        if lines:
            self.counts[reason] += count or len(lines)
            named = self.lines.setdefault(reason, [])
            named += lines[: _MOST_NAMED - len(named)]


@dataclass(frozen=True)
class RawTable:
    format: str
    columns: list[str | None]
    """The column that was taken for each role."""
    rows: Rows
    header: Sequence[str] = ()
