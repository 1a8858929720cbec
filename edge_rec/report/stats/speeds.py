"""Whether one run's model is faster than another's, from their interleaved rounds."""

import math
from statistics import median

from edge_rec.evaluation.runs.folder import Run
from edge_rec.evaluation.runs.records import Timing
from edge_rec.report.records import LatencyRatio

MARGIN = 1.1
"""Two latencies within this factor of each other count as equal."""


def speed_against(reference: Run, run: Run) -> LatencyRatio:
    """Return the ratio of two runs' latencies, or nothing unless `time` timed them together."""
    if (
        not (reference.timing and run.timing)
        or reference.timing["contest"] != run.timing["contest"]
    ):
        return {}
    return latency_ratio(reference.timing, run.timing)


def latency_ratio(reference: Timing, other: Timing) -> LatencyRatio:
    pairs = zip(reference["round_ms"], other["round_ms"], strict=True)
    ratios = sorted(after / before for before, after in pairs)
    outside = _left_out(len(ratios))
    ratio, low, high = median(ratios), ratios[outside], ratios[-1 - outside]
    found: LatencyRatio = {"latency_ratio": ratio, "latency_ratio_ci": [low, high]}
    if high < 1 and ratio < 1 / MARGIN:
        return {**found, "latency_judgement": "faster"}
    if low > 1 and ratio > MARGIN:
        return {**found, "latency_judgement": "slower"}
    equal = low >= 1 / MARGIN and high <= MARGIN
    return {**found, "latency_judgement": "equal" if equal else "unclear"}


def _left_out(rounds: int) -> int:
    """Count the rounds at each end that lie outside the median's 95% interval (the sign test).

    It assumes nothing of the noise, so one round that a neighbour spoiled moves nothing.
    """
    tail = 0
    for count in range(rounds):
        tail += math.comb(rounds, count)
        if tail * 40 > 2**rounds:
            return max(count - 1, 0)
    return 0
