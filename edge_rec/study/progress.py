"""How far a study has come, for whoever watches it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edge_rec.evaluate.runs import read_summary
from edge_rec.report.records import (
    Row,
    as_row,
)


@dataclass(frozen=True)
class StudyProgress:
    steps: dict[str, tuple[int, int]]
    """For each kind of step, how many are done and how many there are."""
    rows: dict[str, Row | None]
    """Each row's summary, once it has one."""


Watcher = Callable[[StudyProgress], None]


class Tracker:
    def __init__(self, out: Path, watch: Watcher) -> None:
        self._out, self._watch, self._ready = out, watch, set[str]()
        self._outputs: dict[str, set[str]] = {}
        self._rows: dict[str, Row | None] = {}

    def expect(self, outputs: dict[str, set[str]], rows: list[str]) -> None:
        """`outputs` are those of each kind of step before the evaluation, by their names."""
        self._outputs = outputs | {"evaluate": {f"runs/{row}" for row in rows}}
        self._rows = dict.fromkeys(rows)
        self._tell()

    def ready(self, output: str) -> None:
        self._ready.add(output)
        if output.startswith("runs/"):
            name = output.removeprefix("runs/")
            self._rows[name] = as_row(read_summary(self._out / output), name)
        self._tell()

    def _tell(self) -> None:
        steps = {s: (len(names & self._ready), len(names)) for s, names in self._outputs.items()}
        self._watch(StudyProgress({s: n for s, n in steps.items() if n[1]}, dict(self._rows)))
