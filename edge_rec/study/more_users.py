"""Decides how many more users each row gets, within a study's time for them.

It reads only the runs, and no clock, so a finished study comes to the same end again.
"""

import math
from bisect import bisect_right
from statistics import fmean
from typing import cast

from edge_rec.evaluation.runs.folder import Run
from edge_rec.report.compare import Comparison
from edge_rec.study.steps import AddUsers

_LEAST_SHARE = 0.1
"""With less of the time left than this, another round would hardly narrow an interval."""


def next_round(comparison: Comparison, step: AddUsers) -> dict[str, int]:
    """Return the rows to continue, each with its next number of users."""
    runs = {entry.name: entry.run for entry in comparison.entries}
    users = {row: len(run.lines) for row, run in runs.items()}
    each = {row: _seconds_a_user(run, step.first) for row, run in runs.items()}
    left = step.seconds - sum(each[row] * max(0, users[row] - step.first) for row in runs)
    if left < _LEAST_SHARE * step.seconds:
        return {}
    wanted = comparison.users_to_decide(step.most)

    def cost(most: int) -> float:
        return sum(each[row] * max(0, min(n, most) - users[row]) for row, n in wanted.items())

    most = bisect_right(range(1, step.most + 1), left, key=cost)
    return {row: min(n, most) for row, n in wanted.items() if most > users[row]}


def _seconds_a_user(run: Run, first: int) -> float:
    """Return the time of an added user, or of one of the `first` if none was added yet."""
    times = [line.get("latency_ms", 0) for line in run.lines.values()]
    execution = run.summary.get("identity", {})
    at_once = math.prod(cast(int, execution.get(key, 1)) for key in ("workers", "batch"))
    return fmean(times[first:] or times) / 1000 / at_once
