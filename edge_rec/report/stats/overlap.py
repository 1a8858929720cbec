"""How two runs' lists differ, which they can do a great deal while NDCG does not."""

from statistics import fmean

from edge_rec.evaluation.runs.folder import Run
from edge_rec.evaluation.runs.records import Line
from edge_rec.report.records import ListAgreement
from edge_rec.report.stats.paired import common_users, interval_of_mean, top_of, with_lists


def _overlap(a: Line, b: Line) -> float:
    first, second = (set(filter(None, top_of(line))) for line in (a, b))
    return len(first & second) / max(len(first), len(second)) if first or second else 1.0


def listed_users(run: Run) -> list[str]:
    return [user for user, line in run.lines.items() if line["items"] is not None]


def coverage(run: Run, users: int | None = None) -> float | None:
    """Return the share of the catalogue that is in the top K of the first users with a list."""
    lines = [run.lines[user] for user in listed_users(run)[:users]]
    listed = {item for line in lines for item in top_of(line) if item}
    return min(1.0, len(listed) / run.summary["dataset"]["items"]) if lines else None


def list_agreement(reference: Run, run: Run) -> ListAgreement:
    """Compare two runs' log p over their common users, and their lists where both have one."""
    pairs = [(reference.lines[user], run.lines[user]) for user in common_users(reference, run)]
    scored = [(a, b) for a, b in pairs if "target_score" in a and "target_score" in b]
    changes = [b["target_score"] - a["target_score"] for a, b in scored]
    found: ListAgreement = {
        "target_score_delta": fmean(changes) if changes else None,
        "target_score_delta_ci": interval_of_mean(changes, scored),
    }
    if listed := with_lists(pairs):
        overlaps = [_overlap(a, b) for a, b in listed]
        found["overlap"], found["overlap_ci"] = fmean(overlaps), interval_of_mean(overlaps, listed)
        found["identical"] = fmean(top_of(a) == top_of(b) for a, b in listed)
    return found
