"""Run folders: summary.json, and users.jsonl with a line for each user."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from edge_rec import __version__
from edge_rec.core.errors import UserError
from edge_rec.core.locking import locked
from edge_rec.core.reading import check_version, read_json_lines, read_json_object
from edge_rec.core.writing import new_folder, write_json
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import Case, training_counts
from edge_rec.evaluate.metrics import PRIMARY, Rank, rank_of
from edge_rec.evaluate.totals import RunTotals

FORMAT_VERSION = 1
SUMMARY, USERS = "summary.json", "users.jsonl"
UNFINISHED, TIMING = "unfinished.json", "timing.json"
_SAMPLES, _RECENT_ITEMS = 5, 20

Line = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    summary: dict[str, Any]
    lines: dict[str, Line]
    """By user."""
    timing: dict[str, Any] | None = None
    """Its latency in turns with other runs, if `time` has taken that."""

    @cached_property
    def gains(self) -> dict[str, float]:
        """Each user's primary metric."""
        return {user: PRIMARY.of(line_rank(line)) for user, line in self.lines.items()}


def line_rank(line: Line) -> Rank:
    return rank_of(line["target"], line["items"])


class LineAnnotator:
    """Gives each line what a report needs of the dataset, so that a run folder is enough."""

    def __init__(self, dataset: Dataset) -> None:
        self._counts, self._titles = training_counts(dataset), dataset.titles

    def add(self, line: Line, case: Case, number: int) -> None:
        line["history_length"] = len(case.history)
        line["target_popularity"] = self._counts[case.target]
        if number < _SAMPLES:
            line["recent"] = case.history[-_RECENT_ITEMS:]
            named = [*line["recent"], case.target, *line["items"]]
            line["titles"] = {item: self._titles[item] for item in named if item in self._titles}


def summarise(
    model: str, dataset: Dataset, protocol: dict[str, Any], totals: RunTotals
) -> dict[str, Any]:
    """The part of a summary that every run has."""
    return {
        "format_version": FORMAT_VERSION,
        "edge_rec": __version__,
        "model": model,
        "dataset": {
            "name": dataset.name,
            "synthetic": dataset.synthetic,
            "items": len(dataset.items),
            "sequences": dataset.sequences_digest,
        },
        "protocol": protocol,
        **totals.figures(),
    }


@contextmanager
def new_run(path: Path) -> Iterator[Path]:
    """A folder for `write_run`, which takes the name `path` once it is whole."""
    with locked(path), new_folder(path, SUMMARY, (SUMMARY, USERS, TIMING).__contains__) as folder:
        yield folder


def write_run(folder: Path, summary: dict[str, Any], lines: list[Line]) -> None:
    write_json(folder / SUMMARY, summary)
    with (folder / USERS).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def read_summary(folder: Path) -> dict[str, Any]:
    if (folder / UNFINISHED).exists():
        raise UserError(f"{folder} is unfinished. Repeat its `eval` command to resume it.")
    if not (folder / SUMMARY).is_file():
        fault = f"is not a run: it has no {SUMMARY}" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {fault}. Name a folder that `eval` or `score` wrote.")
    summary = read_json_object(folder / SUMMARY)
    check_version(summary.get("format_version"), FORMAT_VERSION, folder / SUMMARY)
    match summary:
        case {
            "users": int(users),
            "metrics": dict(),
            "dataset": {"name": str(), "synthetic": bool(), "items": int(), "sequences": str()},
            "protocol": {"split": str(), "exclude_seen": _},
        } if users > 0:
            pass
        case _:
            raise UserError(f"{folder / SUMMARY} is damaged: it lacks keys that every run has.")
    return summary


def read_timing(folder: Path) -> dict[str, Any] | None:
    if not (folder / TIMING).exists():
        return None
    timing = read_json_object(folder / TIMING)
    check_version(timing.get("format_version"), FORMAT_VERSION, folder / TIMING)
    match timing:
        case {"contest": str(), "round_ms": [_, _, *_], "figures": {"latency_ms": dict()}}:
            return timing
    raise UserError(f"{folder / TIMING} is damaged. Delete it, or time the runs again.")


def read_run(folder: Path) -> Run:
    summary, lines = read_summary(folder), {}
    for where, line in read_json_lines(folder / USERS):
        match line:
            case {"user": str(user), "target": str(), "items": list()}:
                lines[user] = line
            case _:
                raise UserError(f"{where} lacks a user, a target or its items.")
    if len(lines) != (users := summary["users"]):
        raise UserError(
            f"{folder / USERS} has {len(lines)} users, and its summary says {users}. "
            "It may be cut short: copy it again."
        )
    return Run(folder.resolve().name, summary, lines, read_timing(folder))
