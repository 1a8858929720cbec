"""The numbers behind a report's pictures."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from edge_rec.core.provenance import CompressionRecord
from edge_rec.evaluation.runs.folder import Run
from edge_rec.report.stats.rows import ComparedRun

Point = tuple[float, float]

_FEWEST_IN_GROUP = 20
_CONVERSION = ("table_quant", "rounding", "trimmed_from", "merged")
_OUTCOMES = CompressionRecord.__annotations__.keys() - {
    "method",
    "keep",
    "calibration",
    "rank_multiple",
}


def pareto_front(points: Sequence[Point]) -> list[Point]:
    """Return the (cost, quality) points that nothing as cheap beats, cheapest first."""
    front: list[Point] = []
    for cost, quality in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or quality > front[-1][1]:
            front.append((cost, quality))
    return front


def sweeps(entries: Sequence[ComparedRun], swept: str) -> dict[str, list[Point]]:
    """Return quality against a setting, with a line for the files that differ in it alone.

    If any method has several values of the setting, every compressed file is a point.
    """
    swept_files = [(entry, _settings(entry, entries)) for entry in entries if entry.compression]
    values = {(own["method"], own[swept]) for _, own in swept_files}
    if len(values) == len(dict(values)):
        return {}
    keys = dict.fromkeys(key for _, own in swept_files for key in own)
    varied = [key for key in keys if len({str(own.get(key)) for _, own in swept_files}) > 1]
    lines = defaultdict(set)
    for entry, own in swept_files:
        named = [key for key in varied if key not in (swept, "method", "quant") and key in own]
        others = (f"{key.replace('_', ' ')} {own[key]}" for key in named)
        label = ", ".join([own["method"], str(entry.quant), *others])
        lines[label].add((own[swept], entry.quality))
    return {label: sorted(points) for label, points in lines.items()}


def _settings(entry: ComparedRun, entries: Sequence[ComparedRun]) -> dict[str, Any]:
    """Return all that was chosen for a compressed file, with a name for its model."""
    provenance: Mapping[str, Any] = entry.row["provenance"]
    chosen = provenance["compression"] | {key: provenance.get(key) for key in _CONVERSION}
    chosen["after"] = chosen.get("first", {}).get("method")
    chosen["model of"] = next(other.name for other in entries if other.is_variant_of(entry))
    return {
        key: value for key, value in chosen.items() if key not in _OUTCOMES and value is not None
    }


def group_labels(starts: Sequence[int]) -> list[str]:
    inner = [f"{a}" if b == a + 1 else f"{a}–{b - 1}" for a, b in pairwise(starts)]
    return [*inner, f"{starts[-1]}+"]


def quality_by_group(
    run: Run, reference: Run, key: str, starts: Sequence[int]
) -> dict[int, tuple[float, int]]:
    """Return the mean quality and the number of users in each large enough range of `key`.

    The users are the reference's, so a run that lacks some has no groups.
    """
    groups = defaultdict(list)
    for user, line in reference.lines.items() if reference.lines.keys() <= run.lines.keys() else ():
        if isinstance(value := line.get(key), int):
            groups[bisect_right(starts, value) - 1].append(run.gains[user])
    large = (group for group in sorted(groups) if len(groups[group]) >= _FEWEST_IN_GROUP)
    return {group: (fmean(groups[group]), len(groups[group])) for group in large}
