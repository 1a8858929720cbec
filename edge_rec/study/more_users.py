"""Decides how many more users each row gets, within a study's time for them.

It reads only the runs, and no clock, so a finished study comes to the same end again.
"""

from bisect import bisect_right
from pathlib import Path

from edge_rec.evaluation.runs.folder import USERS
from edge_rec.report.compare import Comparison
from edge_rec.study.steps import AddUsers

_LEAST_SHARE = 0.1
"""With less of the time left than this, another round would hardly narrow an interval."""


def next_round(comparison: Comparison, step: AddUsers) -> dict[str, int]:
    """Return the rows to continue, each with its next number of users."""
    runs = {entry.name: entry.run.summary for entry in comparison.entries}

    def seconds(row: str, since: int, until: int) -> float:
        return max(0, until - since) / runs[row]["users_per_second"]

    left = step.seconds - sum(seconds(row, step.first, runs[row]["users"]) for row in runs)
    if left < _LEAST_SHARE * step.seconds:
        return {}
    wanted = comparison.users_to_decide(step.most)

    def cost(most: int) -> float:
        return sum(seconds(row, runs[row]["users"], min(n, most)) for row, n in wanted.items())

    most = bisect_right(range(1, step.most + 1), left, key=cost)
    return {row: min(n, most) for row, n in wanted.items() if most > runs[row]["users"]}


def stored_users(run: Path) -> int:
    """Count the users that a run has so far, even if it was stopped."""
    return (run / USERS).read_bytes().count(b"\n") if (run / USERS).exists() else 0
