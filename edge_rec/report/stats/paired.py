"""The mean paired difference in the primary metric, its interval, and its judgement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean

import numpy as np
from numpy.typing import ArrayLike

from edge_rec.evaluation.metrics import PRIMARY, Metric
from edge_rec.evaluation.runs.folder import Run
from edge_rec.evaluation.runs.records import Line, line_hits
from edge_rec.report.records import Judgement

FEWEST_DIFFERING = 30
"""With fewer users on whom two runs differ, their own variance cannot be trusted."""
FEWEST_USERS = 30
Z = NormalDist().inv_cdf(0.975)
"""Every interval is a 95% interval of its own pair of runs, whatever else the table holds."""
_FEWEST_FOR_A_SIGN = 6
"""With fewer differing users, not even a unanimous sign test reaches 95%."""
_ASSUMED_HITS = 2
"""These are added to the observed hits, so that a sample without any does not look certain."""

Pairs = Sequence[tuple[Line, Line]]


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float
    high: float
    users: int
    differing: int
    reference: float
    """The reference's own mean, over the same users."""
    retained_half_width: float | None
    """Half the width of the interval of the ratio of the two means, if there is one."""
    same_lists: bool = False

    def judge(self, margin: float) -> Judgement:
        """Judge the difference, if a share `margin` of the reference's mean may be lost."""
        if self.same_lists:
            return "the same"
        if self.low > 0:
            return "better"
        if self.low >= -margin * self.reference:
            return "no worse"
        return "worse" if self.high < 0 else "too few users"

    def users_needed(self, margin: float) -> int | None:
        """Estimate how many users would give a judgement, at this mean and variance."""
        distance = max(self.mean + margin * self.reference, -self.mean)
        if self.users < FEWEST_USERS or distance <= 0:
            return None
        return int(float(f"{self.users * ((self.high - self.low) / 2 / distance) ** 2:.2g}"))


def variance_of_mean(values: ArrayLike, users: Sequence[str] | None = None) -> float:
    """Return the variance of the values' mean, with each user's cases as one cluster."""
    deviations = np.asarray(values) - np.mean(np.asarray(values))
    clusters = np.unique(users, return_inverse=True)[1] if users else np.arange(len(deviations))
    sums = np.bincount(clusters, deviations)
    if len(sums) < 2:
        return math.inf
    return float(sums @ sums) * len(sums) / (len(sums) - 1) / len(deviations) ** 2


def difference(
    reference: ArrayLike,
    other: ArrayLike,
    users: Sequence[str] | None = None,
    of_lists: float = 0.0,
) -> Difference:
    """Return the mean paired difference of two runs' gains, with its confidence interval.

    Hits are rare, so the lists may differ where no target happened to be. `of_lists`, the variance
    that they let one expect, is added in full if no gain differs, and fades out as more do.
    The gains that do differ are a valid test of zero, so it never undoes a difference they show.
    """
    steps = np.subtract(other, reference)
    count, differing, mean = len(steps), int(np.count_nonzero(steps)), float(steps.mean())
    unseen = of_lists * max(0, 1 - differing / FEWEST_DIFFERING) / count
    observed = variance_of_mean(steps, users)
    half_width = Z * math.sqrt(observed + unseen)
    own, of_ratio = float(np.mean(np.asarray(reference))), None
    if (len(set(users)) if users else count) < FEWEST_USERS:
        return Difference(mean, -1.0, 1.0, count, differing, own, None)
    if own:  # By the delta method, since the reference's mean is uncertain too.
        residuals = steps - mean / own * np.asarray(reference)
        of_ratio = Z * math.sqrt(variance_of_mean(residuals, users) + unseen) / own
        if np.count_nonzero(other) < FEWEST_DIFFERING:  # Or no hits at all would look certain.
            of_ratio = max(of_ratio, half_width / own)
    low, high = max(mean - half_width, -1.0), min(mean + half_width, 1.0)
    if differing >= _FEWEST_FOR_A_SIGN and abs(mean) > (reach := Z * math.sqrt(observed)):
        low, high = (mean - reach, high) if mean > 0 else (low, mean + reach)
    return Difference(mean, low, high, count, differing, own, of_ratio)


def top_of(line: Line, k: int = PRIMARY.k) -> tuple[str | None, ...]:
    return tuple((line["items"] or ())[:k])


def with_lists(pairs: Pairs) -> Pairs:
    """Return the pairs in which both runs gave a whole list, and not only the target's rank."""
    return [pair for pair in pairs if all(line["items"] is not None for line in pair)]


def variance_of_lists(pairs: Pairs, metric: Metric) -> float:
    """Return the mean over pairs of Σ P(an item is the target) · (its change in gain)².

    That probability is the runs' hit rate, spread over the ranks r in proportion to 1/r.
    """
    hits = sum(
        rank <= metric.k for pair in pairs for line in pair for rank in line_hits(line).ranks
    )
    at_first = (hits / 2 + _ASSUMED_HITS) / len(pairs) / sum(1 / r for r in range(1, metric.k + 1))
    tops = [[top_of(line, metric.k) for line in pair] for pair in with_lists(pairs)]
    # Without any list, the worst case stands in.
    disjoint: list[tuple[str | None, ...]] = [
        tuple(f"{side}{r}" for r in range(metric.k)) for side in "ab"
    ]
    total = 0.0
    for top in tops or [disjoint]:
        first, second = ({item: r for r, item in enumerate(items, 1)} for items in top)
        for item in first.keys() | second.keys() if first != second else ():
            ranks = first.get(item), second.get(item)
            change = metric.of(ranks[0]) - metric.of(ranks[1])
            total += min(1, at_first / min(filter(None, ranks))) * change**2
    return total / max(len(tops), 1)


def common_users(first: Run, second: Run) -> list[str]:
    return [user for user in first.lines if user in second.lines]


def interval_of_mean(values: Sequence[float], pairs: Pairs) -> list[float] | None:
    """Return the 95% interval of the mean of a value for each pair, if there are enough."""
    if len(values) < FEWEST_USERS:
        return None
    mean, half_width = fmean(values), Z * variance_of_mean(values, users_of(pairs)) ** 0.5
    return [mean - half_width, mean + half_width] if math.isfinite(half_width) else None


def users_of(pairs: Pairs) -> list[str] | None:
    """Return each pair's user, or None if no user has several cases."""
    return [line["user"] for line, _ in pairs] if any("case" in line for line, _ in pairs) else None


def run_difference(reference: Run, run: Run) -> Difference | None:
    """Return the difference in the primary metric over the common users, if there are any."""
    if not (cases := common_users(reference, run)):
        return None
    pairs, metric = [(reference.lines[case], run.lines[case]) for case in cases], reference.metric
    before, after = ([r.gains[case] for case in cases] for r in (reference, run))
    few = sum(a != b for a, b in zip(before, after, strict=True)) < FEWEST_DIFFERING
    of_lists = variance_of_lists(pairs, metric) if few else 0.0
    found = difference(before, after, users_of(pairs), of_lists)
    same = [top_of(a, metric.k) == top_of(b, metric.k) for a, b in with_lists(pairs)]
    if not found.differing and len(same) >= min(len(pairs), FEWEST_USERS) and all(same):
        half_width = 0.0 if found.reference else None
        return replace(found, low=0.0, high=0.0, retained_half_width=half_width, same_lists=True)
    return found
