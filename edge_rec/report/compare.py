"""`compare`: runs side by side, each paired user by user with the first."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from edge_rec.core.errors import UserError
from edge_rec.evaluate.metrics import K, ndcg
from edge_rec.evaluate.runs import Line, Run, line_rank, read_run
from edge_rec.report.paired import FEWEST_DIFFERING, mean_with_interval


def compare(folders: Sequence[Path]) -> dict[str, Any]:
    """Each run's summary, with its difference from the first, and what readers should know."""
    runs = [read_run(folder) for folder in folders]
    _check_comparable(runs, folders)
    unique = len({run.name for run in runs}) == len(runs)
    rows = [
        {"name": run.name if unique else str(folder), **run.summary}
        for run, folder in zip(runs, folders, strict=True)
    ]
    for row, run in zip(rows[1:], runs[1:], strict=True):
        row |= _against(runs[0], run)
    return {"runs": rows, "notes": _notes(rows)}


def _check_comparable(runs: list[Run], folders: Sequence[Path]) -> None:
    aspects = {
        "dataset": lambda run: run.summary["dataset"]["sequences"],
        "--split": lambda run: run.summary["protocol"]["split"],
        "--exclude-seen": lambda run: run.summary["protocol"]["exclude_seen"],
    }
    for aspect, read in aspects.items():
        stated = {read(run): folder for run, folder in zip(runs, folders, strict=True)}
        stated.pop(None, None)
        if len(stated) > 1:
            first, second, *_ = stated.values()
            raise UserError(
                f"{first} and {second} differ in their {aspect}, so their figures do not "
                "measure the same thing. Evaluate them alike."
            )


def _against(reference: Run, run: Run) -> dict[str, Any]:
    pairs = [(line, run.lines[user]) for user, line in reference.lines.items() if user in run.lines]
    if not pairs:
        raise UserError(
            f"{reference.name} and {run.name} have no user in common. Use the same --seed."
        )
    differences = [ndcg(line_rank(b), K) - ndcg(line_rank(a), K) for a, b in pairs]
    delta, interval = mean_with_interval(differences)
    differing = sum(map(bool, differences))
    return {
        "delta": delta,
        "delta_ci": interval,
        "paired_users": len(pairs),
        "differing_users": differing,
        "too_few_users": differing < FEWEST_DIFFERING,
        "overlap": fmean(_overlap(a, b) for a, b in pairs),
    }


def _overlap(a: Line, b: Line) -> float:
    """The share of the top K that two lists have in common, in any order."""
    first, second = (set(line["items"][:K]) - {None} for line in (a, b))
    return len(first & second) / max(len(first), len(second), 1)


def _notes(rows: list[dict[str, Any]]) -> list[str]:
    notes = []
    if len({row["users"] for row in rows} | {row["paired_users"] for row in rows[1:]}) > 1:
        counts = ", ".join(f"{row['name']} {row['paired_users']:,}" for row in rows[1:])
        notes.append(
            "The runs cover different users. Each row's metrics are over its own, and its "
            f"difference over those it shares with the first row: {counts}."
        )
    if any(row.get("too_few_users") for row in rows):
        notes.append(
            f"Too few users: under {FEWEST_DIFFERING} differ from the first row in NDCG@{K}. "
            "Go by the overlap and the target's log-probability, or evaluate more users."
        )
    served = [row for row in rows if row.get("engine")]
    if len({row["engine"] for row in served}) > 1:
        notes.append("Engines differ in speed and memory: compare those within one engine.")
    if len({(str(row.get("machine")), row.get("threads")) for row in served}) > 1:
        notes.append("The runs used different machines or threads, so their latencies differ too.")
    if len({(row["protocol"].get("search"), row["protocol"].get("beams")) for row in served}) > 1:
        notes.append("The runs searched differently (--search or --beams).")
    return notes
