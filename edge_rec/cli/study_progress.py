"""Shows a running study's stages, and its table as it fills in."""

from dataclasses import replace
from typing import TYPE_CHECKING

from rich.console import Group
from rich.text import Text

from edge_rec.cli.tables import grid
from edge_rec.cli.terminal import ABOVE_BAR, plain
from edge_rec.report.render.table import Table, table_of

if TYPE_CHECKING:
    from edge_rec.study.progress import StudyProgress


_MOST_ROWS = 12
"""More would push the progress bar off a terminal of 24 lines."""


def _stages(progress: "StudyProgress") -> Text:
    line = Text()
    for stage, (done, total) in progress.stages.items():
        mark, style = ("✓", "green") if done == total else ("·", "dim")
        mark, style = ("▶", "bold") if stage == progress.current else (mark, style)
        line.append(f"{mark} {stage} {done}/{total}  ", style)
    return line


def _table(progress: "StudyProgress") -> Table:
    """Return the rows around the one being evaluated, each with its own cells or with none."""
    finished = {name: row for name, row in progress.rows.items() if row}
    first = max(0, min(len(finished) + len(progress.failed) + 1, len(progress.rows)) - _MOST_ROWS)
    names, columns = list(progress.rows)[first : first + _MOST_ROWS], []
    if finished:
        known = table_of(list(finished.values()))
        for place, column in enumerate(known.only(known.main).columns):
            cells = dict.fromkeys(progress.failed, "" if place else "failed")
            cells |= dict(zip(finished, column.cells, strict=True))
            columns.append(replace(column, cells=[cells.get(name, "") for name in names]))
    return Table("", names, columns, [], [], [])


def watch(progress: "StudyProgress") -> None:
    """Put the study's progress above the progress bar of each step from now on."""
    ABOVE_BAR.set(Group(plain(""), _stages(progress), "", grid(_table(progress)), ""))
