"""Run folders: summary.json, and users.jsonl with a line for each user."""

import json
import math
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

from edge_rec import __version__
from edge_rec.core.errors import UserError
from edge_rec.core.provenance import origin_of
from edge_rec.core.reading import check_version, file_digest, read_json_lines, read_json_object
from edge_rec.core.records import damaged, validated
from edge_rec.core.writing import new_folder, write_json
from edge_rec.data.dataset import Case, Dataset
from edge_rec.data.split import training_counts
from edge_rec.evaluation.metrics import PRIMARY, Metric, mean_metrics, metrics_of, primary_of
from edge_rec.evaluation.options import EvalProtocol
from edge_rec.evaluation.runs.records import (
    KEY_GROUPS,
    Line,
    RunSummary,
    Timing,
    case_id,
    line_hits,
)
from edge_rec.evaluation.runs.totals import RunTotals
from edge_rec.prompts.spec import read_spec

FORMAT_VERSION = 4
SUMMARY, USERS = "summary.json", "users.jsonl"
UNFINISHED, TIMING = "unfinished.json", "timing.json"
_SAMPLES, _RECENT_ITEMS = 5, 20
_REPORTED = (
    "latency_ms",
    "target_score",
    "history_length",
    "target_popularity",
    "case",
    "targets",
    "rank",
    "ranks",
)


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    summary: RunSummary
    lines: dict[str, Line]
    """The lines by their case's id, which is the user's unless a user has several."""
    timing: Timing | None = None
    """Its latency from interleaved runs, if `time` has measured that."""

    @cached_property
    def metric(self) -> Metric:
        return primary_of(self.summary["protocol"])

    @cached_property
    def gains(self) -> dict[str, float]:
        """Each user's primary metric."""
        return {user: self.metric.of_hits(line_hits(line)) for user, line in self.lines.items()}


def origin_of_run(summary: RunSummary) -> str | None:
    """Return the origin of a run's file, or None if the run is not of a file."""
    if "origin" in summary or "provenance" not in summary:
        return summary.get("origin")
    return origin_of(summary["provenance"], lambda: summary["model_sha256"])


def is_same_model(first: RunSummary, second: RunSummary) -> bool:
    """Tell whether two runs are of variants of one model. Nothing else decides that."""
    origin = origin_of_run(first)
    return origin is not None and origin == origin_of_run(second)


class LineAnnotator:
    """Gives each line what a report needs of the dataset, so that a run folder is enough."""

    def __init__(self, dataset: Dataset, protocol: EvalProtocol) -> None:
        self._largest_cutoff = protocol.list_length
        self._counts, self._titles = training_counts(dataset), dataset.titles
        self._known = dataset.occurring

    def add(self, line: Line, case: Case, number: int, *, keep_list: bool = True) -> None:
        if case.number > 1:
            line["case"] = case.id
        if case.more_targets:
            line["targets"] = list(case.targets)
        ranks = [rank for rank in line_hits(line).ranks if rank <= self._largest_cutoff]
        line["rank"] = min(ranks, default=None)
        if case.more_targets:
            line["ranks"] = ranks
        if not keep_list:
            line["items"] = None
            line.pop("scores", None)
            line.pop("target_score", None)
        if new := sum(target not in self._known for target in case.targets):
            line["new_targets"] = new
        if case.candidates is not None:
            line["candidates"] = list(case.candidates)
        line["history_length"] = len(case.history)
        line["target_popularity"] = self._counts[case.target]
        if number < _SAMPLES and line["items"] is not None:
            line["recent"] = list(case.history[-_RECENT_ITEMS:])
            named = [*line["recent"], case.target, *filter(None, line["items"])]
            line["titles"] = {item: self._titles[item] for item in named if item in self._titles}


def summarise(
    model: str, dataset: Dataset, protocol: Mapping[str, object], totals: RunTotals
) -> RunSummary:
    """Return the part of a summary that every run has."""
    summary = {
        "format_version": FORMAT_VERSION,
        "edge_rec": __version__,
        "model": model,
        "dataset": {
            "name": dataset.name,
            "synthetic": dataset.synthetic,
            "items": len(dataset.items),
            "sequences": dataset.sequences_digest,
            **({"held_out_by": dataset.held_out.by} if dataset.held_out else {}),
        },
        "protocol": protocol,
        **totals.figures(),
    }
    return validated(RunSummary, summary, model)


def new_run(path: Path) -> AbstractContextManager[Path]:
    """Open a folder for `write_run`, which takes the name `path` once it is whole."""
    return new_folder(path, SUMMARY, (SUMMARY, USERS, TIMING).__contains__)


def write_run(folder: Path, summary: RunSummary, lines: list[Line]) -> None:
    """Write the lines and the summary, and add the lines' hash to `summary`."""
    with (folder / USERS).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    summary["users_sha256"] = file_digest(folder / USERS)
    write_json(folder / SUMMARY, summary)


def checked_summary(stored: Mapping[str, object], path: Path) -> RunSummary:
    check_version(stored.get("format_version"), FORMAT_VERSION, path)
    summary = validated(RunSummary, stored, path)
    groups = (group for group in KEY_GROUPS if group & stored.keys())
    missing = set[str]().union(*groups) - stored.keys()
    needed = {f"HR@{PRIMARY.k}", str(PRIMARY), summary["protocol"].get("metric", str(PRIMARY))}
    for key in ("metrics", "shared_path_metrics", "exact_match_metrics"):
        missing |= needed - cast(Mapping[str, float], stored.get(key, summary["metrics"])).keys()
    if missing or summary["users"] < 1:
        raise damaged(path, f"it lacks {min(missing, default='users')}")
    return summary


def read_summary(folder: Path) -> RunSummary:
    if (folder / UNFINISHED).exists():
        raise UserError(f"{folder} is unfinished. Repeat its `eval` command to resume it.")
    if not (folder / SUMMARY).is_file():
        fault = f"is not a run: it has no {SUMMARY}" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {fault}. Name a folder that `eval` or `score` wrote.")
    return checked_summary(read_json_object(folder / SUMMARY), folder / SUMMARY)


def read_timing(folder: Path) -> Timing | None:
    if not (path := folder / TIMING).exists():
        return None
    stored = read_json_object(path)
    check_version(stored.get("format_version"), FORMAT_VERSION, path)
    timing = validated(Timing, stored, path)
    if len(timing["round_ms"]) < 2 or min(timing["round_ms"]) <= 0:
        raise damaged(path, "its rounds have no times")
    return timing


def _brief(line: Line) -> Line:
    """Keep what a report reads of a line, with one copy of each id. A sample's stays whole."""
    if "recent" in line:
        return line
    kept = {key: line.get(key) for key in _REPORTED if key in line}
    items = line["items"] and tuple(item and sys.intern(item) for item in line["items"])
    ids = {"user": sys.intern(line["user"]), "target": sys.intern(line["target"]), "items": items}
    return cast(Line, ids | kept)


def read_run(folder: Path, *, brief: bool = False) -> Run:
    summary = read_summary(folder)
    checked = (validated(Line, line, where) for where, line in read_json_lines(folder / USERS))
    lines = {case_id(line): line for line in (map(_brief, checked) if brief else checked)}
    _check_lines(folder, summary, lines)
    if "prompt" in summary:  # With the defaults of any fields that were added since.
        summary["prompt"] = read_spec(summary["prompt"], folder / SUMMARY).as_stored()
    # The first release's `score` did not say, but its first few lines have their histories.
    samples = (line for line in lines.values() if "recent" in line)
    if any(set(line["recent"]).intersection(line["items"] or ()) for line in samples):
        summary["protocol"]["exclude_seen"] = False
    return Run(folder.resolve().name, summary, lines, read_timing(folder))


def _check_lines(folder: Path, summary: RunSummary, lines: dict[str, Line]) -> None:
    """Refuse lines that are not the summary's, since a report takes figures from both."""
    if len(lines) != (users := summary["users"]):
        raise UserError(
            f"{folder / USERS} has {len(lines)} users, and its summary says {users}. "
            "It may be cut short: copy it again."
        )
    if "users_sha256" in summary and summary["users_sha256"] != file_digest(folder / USERS):
        raise UserError(
            f"{folder / USERS} has changed since the run ended. Copy the run again, or give the "
            "changed lists to `edge-rec score`."
        )
    hits = [line_hits(line) for line in lines.values()]
    for name, value in mean_metrics(hits, metrics_of(summary["protocol"])).items():
        if not math.isclose(summary["metrics"].get(name, value), value, abs_tol=1e-9):
            raise damaged(folder, f"the {name} of {SUMMARY} is not that of {USERS}")
