"""What hits, expected retention and overlap show: of one file's loss, and between files."""

from edge_rec.evaluation.runs.folder import is_same_model
from edge_rec.report.budgets import Budgets
from edge_rec.report.records import Evidence, Row
from edge_rec.report.stats.paired import FEWEST_USERS
from edge_rec.report.stats.rows import ComparedRun

_HIGH_OVERLAP = 0.88


def evidence_of_small_loss(row: Row, budgets: Budgets) -> Evidence | None:
    """Return what shows that a row's loss is within the margin, or None if nothing does.

    Hits decide where they are conclusive. The reference itself loses nothing. Overlap has no
    bound on the loss, so it never meets --max-loss.
    """
    judgement, margin = row.get("judgement"), budgets.margin
    if judgement in (None, "better", "no worse"):
        return "measured"
    if row["paired_users"] < FEWEST_USERS:
        return None
    if judgement == "the same":
        return "measured"
    most = most_expected_loss(row)
    if most <= margin and may_lose_under(row, most):
        return "expected"
    measured = 1 + row["delta"] / (row["reference_mean"] or 1)
    looks_small = row.get("expected_retained", measured) >= 1 - margin
    looks_small &= row.get("overlap", 0) >= _HIGH_OVERLAP
    if budgets.loss is None and looks_small and may_lose_under(row, margin):
        return "overlap"
    return None


def may_lose_under(row: Row, loss: float) -> bool:
    """Tell whether the hits leave it open that a row loses no more than that share."""
    return row["delta_ci"][1] >= -loss * row["reference_mean"]


def most_expected_loss(row: Row) -> float:
    return 1 - row.get("expected_retained_ci", [0.0])[0]


def best_of(files: list[ComparedRun]) -> tuple[ComparedRun, Evidence | None]:
    """Return the smallest file that no other is ahead of beyond noise, and what told them apart.

    Hits come first. Among the files that they leave, the lists tell the reference's variants apart.
    """
    leader = max(files, key=lambda entry: entry.quality)
    left = [entry for entry in files if entry is leader or not leader.beats(entry)]
    evidence: Evidence | None = "measured" if len(left) < len(files) else None
    kinds: dict[Evidence, str] = {"expected": "expected_sampling_ci", "overlap": "overlap_ci"}
    for kind, key in kinds.items():
        intervals = [own for entry in left if (own := _interval(entry, key))]
        bar = max((low for low, _ in intervals), default=0)
        if len(intervals) == len(left) and any(high < bar for _, high in intervals):
            left = [e for e, (_, high) in zip(left, intervals, strict=True) if high >= bar]
            evidence = kind
    return smallest(left), evidence


def _interval(entry: ComparedRun, key: str) -> list[float] | None:
    if entry.quality_run is entry.reference:
        return [1.0, 1.0]
    found = entry.shown.get(key) if is_same_model(entry.row, entry.reference.summary) else None
    return found if isinstance(found, list) else None


def smallest(files: list[ComparedRun]) -> ComparedRun:
    return min(files, key=lambda entry: (entry.file_bytes, entry.row["latency_ms"]["p95"]))
