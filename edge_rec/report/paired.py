"""The mean paired difference in the primary metric, its interval, and its judgement."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from edge_rec.evaluate.metrics import PRIMARY
from edge_rec.evaluate.runs import Run
from edge_rec.report.records import (
    Judgement,
)

FEWEST_DIFFERING = 30
"""With fewer users on whom two runs differ, the normal approximation cannot be trusted."""


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float
    high: float
    users: int
    differing: int
    reference: float
    """The reference's own mean, over the same users."""

    def judged(self, margin: float) -> Judgement:
        """`margin` is the share of the reference's mean that one is willing to lose."""
        if self.low > 0:
            return "better"
        if self.low >= -margin * self.reference:
            return "no worse"
        return "worse" if self.high < 0 else "too few users"


def difference(reference: ArrayLike, other: ArrayLike, comparisons: int = 1) -> Difference:
    """Of two arrays of gains in [0, 1], a pair for each user.

    The interval is Bonferroni's: that all of `comparisons` such intervals hold is 95% sure.
    """
    steps = np.subtract(other, reference)
    users, differing, mean = len(steps), int(np.count_nonzero(steps)), float(steps.mean())
    z = NormalDist().inv_cdf(1 - 0.025 / comparisons)
    if differing >= FEWEST_DIFFERING:
        reach = z * float(steps.std(ddof=1)) / math.sqrt(users)
        low, high = mean - reach, mean + reach
    else:
        # A bound on how many users could differ, as if each lost or gained all there is.
        high = (math.sqrt(differing) + z) ** 2 / users
        low = -high
    own = float(np.mean(np.asarray(reference)))
    return Difference(mean, max(low, -1.0), min(high, 1.0), users, differing, own)


def common_users(first: Run, second: Run) -> list[str]:
    return [user for user in first.lines if user in second.lines]


def run_difference(reference: Run, run: Run, comparisons: int) -> Difference | None:
    """In the primary metric, over the users that both runs have. None if there are none."""
    if not (users := common_users(reference, run)):
        return None
    if run is reference:
        return Difference(0, 0, 0, len(users), 0, run.summary["metrics"][str(PRIMARY)])
    before, after = ([r.gains[user] for user in users] for r in (reference, run))
    return difference(before, after, comparisons)
