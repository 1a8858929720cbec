"""Draw the pictures in docs/ from finished studies.

python eval/pictures.py out docs/pictures
"""

import json
from pathlib import Path
from typing import Any

import matplotlib
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edge_rec.report.budgets import Budgets
from edge_rec.report.compare import compare

Row = dict[str, Any]

COLOURS = {
    "dense": "#000000",
    "svd": "#888888",
    "whiten": "#CC79A7",
    "od-llm": "#D55E00",
    "anchored": "#E69F00",
    "distill": "#0072B2",
    "narrow": "#009E73",
}
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "edge-rec",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def rows_of(study: Path, *others: Path) -> list[Row]:
    """Each with its method, its settings, and the percentage of the first row's NDCG@10."""
    names = [row["name"] for row in json.loads((study / "comparison.json").read_text())["runs"]]
    rows = compare([*(study / "runs" / name for name in names), *others], Budgets()).rows
    whole = rows[0]["metrics"]["NDCG@10"] / 100
    for row in rows:
        delta, (low, high) = row.get("delta", 0), row.get("delta_ci", (0, 0))
        row |= row["provenance"].get("compression") or {"method": "dense"}
        row |= {
            "retained": 100 + delta / whole,
            "reach": [(delta - low) / whole, (high - delta) / whole],
        }
    return rows


def draw(axes: Axes, rows: list[Row], x: str, line: str = "none") -> None:
    for method in dict.fromkeys(row["method"] for row in rows):
        own = [row for row in rows if row["method"] == method]
        axes.errorbar(
            [row[x] for row in own],
            [row["retained"] for row in own],
            list(zip(*(row["reach"] for row in own), strict=True)),
            color=COLOURS[method],
            label=method,
            linestyle=line,
            marker="o",
            capsize=2,
        )
    axes.axhline(100, color="#999999", linestyle="--", linewidth=1, zorder=0)


def three_studies(out: Path) -> Figure:
    figure = Figure(figsize=(9.5, 3), layout="constrained")
    ablation, keep, calibration = figure.subplots(1, 3, sharey=True)
    draw(ablation, rows_of(out / "ablation")[1:], "method")
    ablation.set(xlabel="method, at keep 0.5", ylabel="NDCG@10 retained (%)", ylim=(0, None))
    ablation.margins(x=0.15)
    draw(keep, rows_of(out / "keep-sweep")[1:], "keep", "-")
    keep.set(xlabel="share of the layers kept")
    keep.legend(frameon=False, loc="lower right")
    draw(calibration, rows := rows_of(out / "calibration-sweep")[1:], "calibration", "-")
    calibration.set(xlabel="calibration samples, at keep 0.5", xscale="log")
    sizes = sorted({row["calibration"] for row in rows})
    calibration.set_xticks(sizes, [f"{size:,}" for size in sizes])
    calibration.minorticks_off()
    return figure


def against_size(out: Path) -> Figure:
    figure = Figure(figsize=(8, 3), layout="constrained")
    studies = {
        "Instruments": rows_of(out / "past-the-paper", out / "instruments-q4_0"),
        "Games": rows_of(out / "games-past-the-paper", out / "games-q4_0"),
    }
    for axes, title in zip(figure.subplots(1, 2, sharey=True), studies, strict=True):
        rows = [row | {"megabytes": row["weight_bytes"] / 1e6} for row in studies[title]]
        draw(axes, rows, "megabytes")
        for row in rows:
            if row["method"] == "dense":
                at = row["megabytes"], row["retained"]
                axes.annotate(
                    row["provenance"]["quant"], at, (-6, 4), textcoords="offset points", ha="right"
                )
        axes.set(title=title, xlabel="weights (MB)", xscale="log")
        axes.set_xticks([0.75, 1, 1.5, 2, 3, 4.5], ["0.75", "1", "1.5", "2", "3", "4.5"])
        axes.minorticks_off()
        axes.margins(y=0.12)
    figure.axes[0].set(ylabel="NDCG@10 retained (%)")
    figure.axes[0].legend(frameon=False, loc="lower right")
    return figure


def main(out: Path, pictures: Path) -> None:
    pictures.mkdir(exist_ok=True)
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context(STYLE):
        for name, picture in (("three-studies", three_studies), ("against-size", against_size)):
            picture(out).savefig(pictures / f"{name}.svg", metadata=nothing)


if __name__ == "__main__":
    typer.run(main)
