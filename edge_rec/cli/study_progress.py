"""A study under way: its steps, and its table filling in."""

from typing import TYPE_CHECKING

from rich.console import Group
from rich.text import Text

from edge_rec.cli.tables import grid
from edge_rec.cli.terminal import BACKDROP, plain
from edge_rec.evaluate.metrics import PRIMARY
from edge_rec.report.table import table_of

if TYPE_CHECKING:
    from edge_rec.study.progress import StudyProgress

_SHOWN = (f"HR@{PRIMARY.k}", str(PRIMARY), "file", "memory", "p50 ms", "p95 ms")
_MOST_ROWS = 12
"""More would push the progress bar off a terminal of 24 lines."""


def _steps(progress: "StudyProgress") -> Text:
    line, current = Text(), True
    for step, (done, total) in progress.steps.items():
        mark, style = (
            ("✓", "green") if done == total else ("▶", "bold") if current else ("·", "dim")
        )
        line.append(f"{mark} {step} {done}/{total}   ", style)
        current &= done == total
    return line


def watch(progress: "StudyProgress") -> None:
    """Put the study's standing above the progress bar of each step from now on."""
    finished = [row for row in progress.rows.values() if row]
    columns = table_of(finished, []).columns if finished else {}
    waiting = len(progress.rows) - len(finished)
    first = max(0, min(len(finished) + 1, len(progress.rows)) - _MOST_ROWS)
    window = slice(first, first + _MOST_ROWS)
    cells = {h: (columns.get(h, [""] * len(finished)) + [""] * waiting)[window] for h in _SHOWN}
    BACKDROP.set(
        Group(plain(""), _steps(progress), "", grid(list(progress.rows)[window], cells), "")
    )
