"""A comparison's pictures, as SVG."""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from edge_rec.core.text import printable
from edge_rec.report.records import Row
from edge_rec.report.render.series import group_labels, pareto_front, quality_by_group, sweeps
from edge_rec.report.stats.rows import ComparedRun

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#888888")
_MARKERS = "osD^vP*Xh"
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A "$" in a run's name is a dollar.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.loc": "upper center",
    "legend.frameon": False,
}
_LONGEST_LABEL = 48

Legend = list[tuple[Any, str]]
"""Each drawn thing and its label. Without any, a picture is left out."""


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    svg: str
    leads: bool
    """Whether it stands beside the verdict."""


def _look(number: int) -> dict[str, Any]:
    """Return the colour and the marker that a run has in every picture."""
    return {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


def _wrapped(name: str) -> str:
    return "\n".join(textwrap.wrap(printable(name), _LONGEST_LABEL, max_lines=4))


def _scale_x(axes: Axes, values: Sequence[float]) -> None:
    if min(values) > 0 and max(values) > 8 * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())


def _against_cost(
    label: str, cost: Callable[[Row], float], timed: bool, entries: list[ComparedRun], axes: Axes
) -> Legend:
    priced = [entry for entry in entries if (entry.is_timed if timed else entry.is_file)]
    if not (points := [(cost(entry.row), entry.quality) for entry in priced]):
        return []
    costs, qualities = zip(*pareto_front(points), strict=True)
    front = [*costs, max(points)[0]], [*qualities, qualities[-1]]
    axes.step(*front, where="post", color="#999999", lw=1, zorder=0)
    legend: Legend = []
    for entry, point in zip(priced, points, strict=True):
        delta, (low, high) = entry.shown.get("delta", 0), entry.shown.get("delta_ci", (0, 0))
        bars = [[min(delta - low, entry.quality)], [high - delta]] if high - low < 2 else 0
        look = _look(entries.index(entry))
        drawn = axes.errorbar(*point, bars, capsize=2, elinewidth=0.8, ls="none", **look)
        legend.append((drawn[0], entry.name))
    lowest, highest = axes.get_ylim()
    for entry in entries:  # A baseline that is far below would flatten the rest.
        if not entry.is_file and entry.quality > lowest - (highest - lowest) / 2:
            axes.axhline(entry.quality, color="#666666", ls="--", lw=0.8)
            at, name = axes.get_yaxis_transform(), _wrapped(entry.name)
            axes.text(0.01, entry.quality, name, transform=at, va="bottom", color="#666666")
    _scale_x(axes, [cost for cost, _ in points])
    axes.margins(0.12)
    axes.set(xlabel=label, ylabel=str(entries[0].run.metric))
    return legend


def _sweep(swept: str, label: str, entries: list[ComparedRun], axes: Axes) -> Legend:
    if not (lines := sweeps(entries, swept)):
        return []
    legend: Legend = [(axes.axhline(entries[0].quality, color="#999999", ls="--"), entries[0].name)]
    for number, (name, points) in enumerate(lines.items()):
        legend.append((axes.plot(*zip(*points, strict=True), **_look(number))[0], name))
    _scale_x(axes, [x for points in lines.values() for x, _ in points])
    axes.set(xlabel=label, ylabel=str(entries[0].run.metric))
    return legend


def _latencies(entries: list[ComparedRun], axes: Axes) -> Legend:
    legend: Legend = []
    shares, ends = np.linspace(0, 99.5, 200), []
    for number, entry in enumerate(entries):
        times = [line["latency_ms"] for line in entry.run.lines.values() if "latency_ms" in line]
        if entry.is_file and entry.run.summary.get("single_request", True) and times:
            took = np.percentile(times, shares)
            [line] = axes.plot(took, shares, markevery=[100, 190], **_look(number))
            legend.append((line, entry.name))
            ends += [took[0], took[-1]]
    if ends:
        _scale_x(axes, ends)
    axes.set(xlabel="latency (ms)", ylabel="requests at least this fast (%)")
    return legend


def _by_group(
    key: str, starts: list[int], label: str, entries: list[ComparedRun], axes: Axes
) -> Legend:
    legend: Legend = []
    users: dict[int, int] = {}
    for number, entry in enumerate(entries):
        if groups := quality_by_group(entry.quality_run, entry.reference, key, starts):
            means = [mean for mean, _ in groups.values()]
            legend.append((axes.plot(list(groups), means, **_look(number))[0], entry.name))
            users = {group: count for group, (_, count) in groups.items()} | users
    names = group_labels(starts)
    axes.set_xticks(list(users), [f"{names[group]}\n({count:,})" for group, count in users.items()])
    axes.set(xlabel=f"{label} (users)", ylabel=str(entries[0].run.metric), ylim=(0, None))
    return legend


_INTERVALS = (
    "Each point is the first row's quality plus the paired difference from it, with that "
    "difference's 95% interval. The grey line joins the files that no cheaper one is above."
)
_GROUPS = "Groups of under 20 users are left out, and so are rows with fewer users than the first."
_by_size = partial(_against_cost, "size (MB)", lambda row: (row["file_bytes"] or 0) / 1e6, False)
_by_latency = partial(
    _against_cost, "latency, 95th percentile (ms)", lambda row: row["latency_ms"]["p95"], True
)
_by_length = partial(_by_group, "history_length", [1, 5, 7, 10, 20], "items in the history")
_by_count = partial(_by_group, "target_popularity", [0, 5, 20, 50, 200], "target's training count")
_PICTURES: list[tuple[str, str, Callable[[list[ComparedRun], Axes], Legend]]] = [
    ("Quality against size", _INTERVALS, _by_size),
    ("Quality against latency", _INTERVALS, _by_latency),
    ("Sweep of the share kept", "", partial(_sweep, "keep", "share of the layers kept")),
    ("Sweep of the calibration", "", partial(_sweep, "calibration", "calibration samples")),
    (
        "Latency distributions",
        "These are of each run's own pass over all its users. The tables have the interleaved "
        "timing where there is one, so they can differ. Markers are at p50 and p95.",
        _latencies,
    ),
    ("Quality by history length", _GROUPS, _by_length),
    ("Quality by item popularity", _GROUPS, _by_count),
]


def pictures(entries: list[ComparedRun]) -> list[Picture]:
    made = []
    for title, caption, draw in _PICTURES:
        # The salt keeps the ids of several pictures on one page apart.
        with matplotlib.rc_context(_STYLE | {"svg.hashsalt": title}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, in its fonts.
            figure = Figure(figsize=(5.2, 3.8))
            axes = figure.subplots()
            if not (legend := draw(entries, axes)):
                continue
            handles, labels = [drawn for drawn, _ in legend], [_wrapped(n) for _, n in legend]
            axes.legend(handles, labels, bbox_to_anchor=(0.5, -0.2), ncols=2)
            made.append(Picture(title, caption, _svg(figure), leads=caption is _INTERVALS))
    return made


def _svg(figure: Figure) -> str:
    stream = io.StringIO()
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(stream, format="svg", bbox_inches="tight", metadata=nothing)
    return "<svg" + stream.getvalue().partition("<svg")[2]
