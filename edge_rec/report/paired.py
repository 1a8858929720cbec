"""The mean of paired differences, and how sure it is."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

FEWEST_DIFFERING = 30
"""With fewer users on whom two runs differ, the interval cannot be trusted."""


def mean_with_interval(differences: Sequence[float]) -> tuple[float, list[float]]:
    """The mean of differences in [-1, 1], and its 95% interval by the normal approximation."""
    mean = fmean(differences)
    if len(differences) < 2:
        return mean, [-1.0, 1.0]
    margin = NormalDist().inv_cdf(0.975) * stdev(differences) / math.sqrt(len(differences))
    return mean, [max(mean - margin, -1.0), min(mean + margin, 1.0)]
