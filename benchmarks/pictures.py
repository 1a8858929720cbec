"""Draw the pictures in docs/ from finished studies.

python benchmarks/pictures.py out docs/pictures [--only beside-the-paper]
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
RIVALS = ("SASRec", "TIGER", "LC-Rec, 7B", "OD-LLM, 7B at keep 0.5")
PUBLISHED = {
    "Instruments": (0.0690, 0.0803, 0.0923, 0.0923),
    "Games": (0.0481, 0.0501, 0.0757, 0.0748),
    "Arts": (0.0592, 0.0703, 0.0902, 0.1084),
}
"""The rivals' NDCG@10, as published in arXiv:2601.09306."""
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "edge-rec",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def rows_of(study: Path) -> list[Row]:
    """Each with its method, its settings, and the percentage of the first row's NDCG@10."""
    names = [row["name"] for row in json.loads((study / "comparison.json").read_text())["runs"]]
    compared = compare([study / "runs" / name for name in names], Budgets())
    rows: list[Row] = [dict(row) for row in compared.rows]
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


def beside_the_paper(out: Path) -> Figure:
    figure = Figure(figsize=(8.5, 2.7), layout="constrained")
    for axes, (title, published) in zip(
        figure.subplots(1, 3, sharex=True, sharey=True), PUBLISHED.items(), strict=True
    ):
        name = title.lower()
        runs = {
            "SASRec (ours)": out / name / "runs/sasrec",
            "semantic codes, 2.3M": out / f"{name}-codes/kept",
            "one token an item, 2M to 4M": out / name / "runs/dense-q8_0",
        }
        measured = {
            model: json.loads((run / "summary.json").read_text())["metrics"]["NDCG@10"]
            for model, run in runs.items()
        }
        for label, figures, colour in (
            ("published", dict(zip(RIVALS, published, strict=True)), "#BBBBBB"),
            ("measured", measured, "#0072B2"),
        ):
            bars = axes.barh(list(figures), list(figures.values()), color=colour, label=label)
            axes.bar_label(bars, fmt="%.4f", padding=2)
        axes.set(title=title, xlabel="NDCG@10, seen items kept", xlim=(0, 0.135))
    figure.axes[0].invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, loc="lower left")
    return figure


def main(out: Path, pictures: Path, only: list[str] | None = None) -> None:
    pictures.mkdir(exist_ok=True)
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context(STYLE):
        for picture in (beside_the_paper, three_studies):
            if (name := picture.__name__.replace("_", "-")) in (only or [name]):
                picture(out).savefig(pictures / f"{name}.svg", metadata=nothing)


if __name__ == "__main__":
    typer.run(main)
