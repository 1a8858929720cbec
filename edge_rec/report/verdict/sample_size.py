"""How many users the rows that a verdict is about need.

A row gains users until the interval of its retention has a fixed width. That width never depends
on the hits, so stopping leaves the interval valid, as stopping at a significant result would not.
"""

import math
from collections.abc import Iterator

from edge_rec.report.budgets import Budgets
from edge_rec.report.stats.rows import ComparedRun
from edge_rec.report.verdict.evidence import may_lose_under, most_expected_loss
from edge_rec.report.verdict.findings import quantized_or_svd
from edge_rec.report.verdict.objections import BelowPopularity, baselines_among
from edge_rec.report.verdict.selection import Choice, Selection, overruns_of

_HALF_WIDTH, _BASELINE_HALF_WIDTH = 0.025, 0.15
_WORTH_DECIDING = 0.9
"""An undecided file gains users only if it has under this share of the chosen file's bytes."""
_SPARE, _MOST_GROWTH = 1.15, 3
"""A small sample's variance is uncertain, so one round at most triples it."""


def users_to_decide(selection: Selection, most: int) -> dict[str, int]:
    """Return the rows that need more users, each with how many it should have next."""
    baselines, budgets = baselines_among(selection.entries), selection.budgets
    for objection in (each for choice in selection.choices for each in choice.objections):
        if isinstance(objection, BelowPopularity) and any(
            baseline.beats(objection.model) for baseline in baselines
        ):
            return {}  # The model has no quality to lose.
    files = [file for choice in selection.choices for file in _contenders(choice, selection)]
    for pair in quantized_or_svd(selection):
        files += [] if pair.evidence else [pair.quantized, pair.svd]
    widths = {file: _half_width(file, budgets) for file in files}
    if selection.files and baselines:
        widths[max(baselines, key=lambda entry: entry.quality)] = _BASELINE_HALF_WIDTH
    wanted = {entry: min(_users_for(entry, width), most) for entry, width in widths.items()}
    largest = max(wanted.values(), default=0)
    wanted |= dict.fromkeys([reference := selection.entries[0], *selection.best], largest)
    wanted |= dict.fromkeys(baselines, max(largest, min(len(reference.quality_run.lines), most)))
    return {e.quality_run.name: n for e, n in wanted.items() if n > len(e.quality_run.lines)}


def _contenders(choice: Choice, selection: Selection) -> Iterator[ComparedRun]:
    """Yield the chosen file, and those in budget that more users could put in its place."""
    budgets, is_open = selection.budgets, bool(choice.overruns) or not choice.evidence
    for entry in selection.devices[choice.device]:
        row = entry.shown
        if "delta" not in row or any(o.budget != "loss" for o in overruns_of(entry, budgets)):
            continue
        is_smaller = entry.file_bytes < _WORTH_DECIDING * choice.entry.file_bytes
        may_pass = may_lose_under(row, budgets.margin)
        may_pass &= row.get("expected_retained", 1) >= 1 - budgets.margin
        if entry is choice.entry or (may_pass and (is_open or (is_smaller and not choice.search))):
            yield entry


def _half_width(file: ComparedRun, budgets: Budgets) -> float:
    if budgets.loss is None or most_expected_loss(file.shown) <= budgets.loss:
        return _HALF_WIDTH
    return min(_HALF_WIDTH, budgets.loss / 2)


def _users_for(entry: ComparedRun, half_width: float) -> int:
    """Estimate the users for that half-width, which is relative for a baseline that is ahead."""
    row = entry.shown
    if "delta" not in row:
        return 0
    low, high = row["retained_ci"] or (0, 2)
    scale = 1 if entry.is_file else max(1, (low + high) / 2)
    return next_users(row["paired_users"], (high - low) / 2, half_width * scale)


def next_users(users: int, half_width: float, wanted: float = _HALF_WIDTH) -> int:
    """Return the size of the next sample, which is `users` once the interval is narrow enough."""
    if half_width <= wanted:
        return users
    return math.ceil(users * min(_SPARE * (half_width / max(wanted, 1e-9)) ** 2, _MOST_GROWTH))
