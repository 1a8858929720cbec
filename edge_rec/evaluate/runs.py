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
from edge_rec.core.reading import check_version, read_json_lines, read_json_object
from edge_rec.core.writing import new_folder, write_json
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import Case, training_counts
from edge_rec.evaluate.metrics import K, Rank, mean_metrics, ndcg, rank_of

FORMAT_VERSION = 1
SUMMARY, USERS = "summary.json", "users.jsonl"
_SAMPLES, _RECENT_ITEMS = 5, 20

Line = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    summary: dict[str, Any]
    lines: dict[str, Line]
    """By user."""

    @cached_property
    def gains(self) -> dict[str, float]:
        """Each user's NDCG@10."""
        return {user: ndcg(line_rank(line), K) for user, line in self.lines.items()}


def line_rank(line: Line) -> Rank:
    return rank_of(line["target"], line["items"])


def add_context(lines: list[Line], cases: list[Case], dataset: Dataset) -> None:
    """Give each line what a report needs of the dataset, so that a run folder is enough for one."""
    counts = training_counts(dataset)
    for line, case in zip(lines, cases, strict=True):
        line |= {"history_length": len(case.history), "target_popularity": counts[case.target]}
    for line, case in zip(lines[:_SAMPLES], cases, strict=False):
        line["recent"] = case.history[-_RECENT_ITEMS:]
        named = [*line["recent"], case.target, *line["items"]]
        line["titles"] = {item: dataset.titles[item] for item in named if item in dataset.titles}


def summarise(
    model: str, dataset: Dataset, protocol: dict[str, Any], lines: list[Line]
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
        "users": len(lines),
        "metrics": mean_metrics([line_rank(line) for line in lines]),
    }


@contextmanager
def new_run(path: Path) -> Iterator[Path]:
    """A folder for `write_run`, which takes the name `path` once it is whole."""
    with new_folder(path, SUMMARY, lambda name: name in (SUMMARY, USERS)) as folder:
        yield folder


def write_run(folder: Path, summary: dict[str, Any], lines: list[Line]) -> None:
    write_json(folder / SUMMARY, summary)
    with (folder / USERS).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def read_run(folder: Path) -> Run:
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
    lines = {}
    for where, line in read_json_lines(folder / USERS):
        match line:
            case {"user": str(user), "target": str(), "items": list()}:
                lines[user] = line
            case _:
                raise UserError(f"{where} lacks a user, a target or its items.")
    if len(lines) != users:
        raise UserError(
            f"{folder / USERS} has {len(lines)} users, and its summary says {users}. "
            "It may be cut short: copy it again."
        )
    return Run(folder.resolve().name, summary, lines)
