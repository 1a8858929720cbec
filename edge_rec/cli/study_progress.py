"""Shows a running study's stages, and its table as it fills in."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text

from edge_rec.cli.tables import grid
from edge_rec.cli.terminal import ABOVE_BAR, bar
from edge_rec.core.text import amount_of_time
from edge_rec.report.render.table import Table, table_of

if TYPE_CHECKING:
    from edge_rec.study.progress import StudyProgress, Watcher


_MOST_ROWS = 10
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


class _WholeRun:
    """The bar of the whole study: the time that has passed, and the estimated rest."""

    def __init__(self, began: float, seconds_left: list[float]) -> None:
        self._began, self._step_began = began, time.monotonic()
        self._current, *self._later = seconds_left or [0]

    def __rich__(self) -> RenderableType:
        now = time.monotonic()
        spent = now - self._began
        left = max(0, self._current - (now - self._step_began)) + sum(self._later)
        status = f"{amount_of_time(spent)} so far, about {amount_of_time(left)} left"
        return bar("The whole study", spent, spent + left, status)


def watcher() -> "Watcher":
    """Return what puts a study's progress above the bar of each step."""
    began = time.monotonic()

    def watch(progress: "StudyProgress") -> None:
        parts: list[RenderableType] = ["", _stages(progress), "", grid(_table(progress)), ""]
        parts += [_WholeRun(began, progress.seconds_left)] * any(progress.seconds_left)
        ABOVE_BAR.set(Group(*parts))

    return watch
