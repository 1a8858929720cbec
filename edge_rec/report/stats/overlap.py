"""How two runs' lists differ, which they can do a great deal while NDCG does not."""

import math
from statistics import fmean

from edge_rec.evaluation.metrics import PRIMARY
from edge_rec.evaluation.runs.folder import Run
from edge_rec.evaluation.runs.records import Line
from edge_rec.report.records import ListAgreement
from edge_rec.report.stats.paired import (
    FEWEST_USERS,
    common_users,
    users_of,
    variance_of_mean,
    z_for,
)


def _top(line: Line) -> set[str]:
    return set(filter(None, line["items"][: PRIMARY.k]))


def _overlap(a: Line, b: Line) -> float:
    first, second = _top(a), _top(b)
    return len(first & second) / max(len(first), len(second)) if first or second else 1.0


def coverage(run: Run) -> float:
    """Return the share of the catalogue that is in somebody's top K."""
    listed = set[str]().union(*map(_top, run.lines.values()))
    return min(1.0, len(listed) / run.summary["dataset"]["items"])


def list_agreement(reference: Run, run: Run, comparisons: int = 1) -> ListAgreement:
    """Compare two runs' lists and log p over their common users, of whom there must be one."""
    pairs = [(reference.lines[user], run.lines[user]) for user in common_users(reference, run)]
    scored = [(a, b) for a, b in pairs if "target_score" in a and "target_score" in b]
    changes = [b["target_score"] - a["target_score"] for a, b in scored]
    mean, interval = fmean(changes) if changes else None, None
    if mean is not None and len(changes) >= FEWEST_USERS:
        half_width = z_for(comparisons) * variance_of_mean(changes, users_of(scored)) ** 0.5
        interval = [mean - half_width, mean + half_width] if math.isfinite(half_width) else None
    return {
        "overlap": fmean(_overlap(a, b) for a, b in pairs),
        "identical": fmean(
            [*a["items"][: PRIMARY.k]] == [*b["items"][: PRIMARY.k]] for a, b in pairs
        ),
        "target_score_delta": mean,
        "target_score_delta_ci": interval,
    }
