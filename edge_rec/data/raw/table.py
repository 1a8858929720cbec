"""Every reader returns the rows of the columns asked for, and counts the rows that it drops."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edge_rec.core.errors import UserError

Rows = Iterator[tuple[int, Sequence[Any]]]
"""A row is its line number and a value for each role. An absent column gives None."""

_MAX_NAMED_LINES = 20


@dataclass
class DroppedRows:
    """Counts the dropped rows by reason."""

    counts: Counter[str] = field(default_factory=Counter)
    lines: dict[str, list[int]] = field(default_factory=dict)
    """The first line numbers of each kind of faulty row."""

    values: dict[str, str] = field(default_factory=dict)
    """For some reasons, it holds a sentence on a faulty value and what to do if it is sound."""

    def fault(self, reason: str, *lines: int, count: int | None = None) -> None:
        if lines:
            self.counts[reason] += count or len(lines)
            named = self.lines.setdefault(reason, [])
            named += lines[: _MAX_NAMED_LINES - len(named)]

    def check_mostly_read(self, path: Path, read: int, ignored: str = "") -> None:
        """Refuse a file with no rows, or with more faulty rows than the `read` ones."""
        faults = {why: self.counts[why] for why in self.lines if not read or why != ignored}
        if sum(faults.values()) > read:
            reason = max(faults, key=faults.__getitem__)
            remedy = "--time-column, which may be none" if "time" in reason else "--user-column"
            raise UserError(
                f"Most rows of {path} cannot be read: {faults[reason]:,} are dropped as "
                f"'{reason}', from line {self.lines[reason][0]}. Check the file, or pass {remedy}."
            )
        if not read:
            raise UserError(f"{path} has no rows{', or only returns' * bool(+self.counts)}.")


@dataclass(frozen=True)
class RawTable:
    format: str
    columns: list[str | None]
    """The names of the columns that were taken for the roles."""
    rows: Rows
    drops: DroppedRows
    header: Sequence[str] = ()
    first_rows: Sequence[Sequence[Any]] = ()
    """Rows with a value for every column of the header."""
    has_lists: bool = False

    def sample(self) -> dict[str, list[str]]:
        """Return the first values of each column, under the name or number that selects it."""
        return {
            str(n + 1) if name.strip().isdecimal() else name: [str(r[n]) for r in self.first_rows]
            for n, name in enumerate(self.header)
            if name.strip()
        }
