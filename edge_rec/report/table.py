"""The comparison table as cells of plain text, for every renderer to lay out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from edge_rec.core.text import amount_of_bytes, milliseconds, printable
from edge_rec.evaluate.metrics import PRIMARY, primary_of, shown_metrics
from edge_rec.report.notes import notes_on, shares_the_machine
from edge_rec.report.records import (
    Row,
)

Columns = dict[str, list[str]]
"""A heading, and the cell of each run under it."""


_LEGEND = {
    "Δ": "Δ: {metric} against the first row, paired by user, with Bonferroni intervals.",
    "judgement": "No worse: shown to lose under {margin:g}% of it. The same: every list is equal.",
    "expected": "Expected: the share of it retained, by the first row's own probabilities.",
    "over seeds": "Over seeds: its mean and standard deviation. The rest is of the first seed.",
    "overlap": f"Overlap: of the top {PRIMARY.k} with the first row's.",
    "log p": "Log p: the held-out item's mean log-probability.",
    "coverage": "Coverage: the catalogue's share that is ever listed.",
    "time": "Time: against the first row's, in turns with it. Equal: shown to be within 10%.",
    "memory": "Memory: the serving process's peak.",
}


@dataclass(frozen=True)
class Table:
    title: str
    names: list[str]
    groups: list[Columns]
    """Quality, likeness and cost. A narrow page may break between them."""
    notes: list[str]

    @property
    def columns(self) -> Columns:
        return {"run": self.names} | {h: cells for g in self.groups for h, cells in g.items()}

    @property
    def body(self) -> list[tuple[str, ...]]:
        return list(zip(*self.columns.values(), strict=True))

    def with_failed(self, causes: dict[str, str]) -> "Table":
        """With a row for each variant that has no figures, and a note that says why."""
        groups = [
            {
                heading: cells + ["failed" if place == 0 else ""] * len(causes)
                for place, (heading, cells) in enumerate(group.items())
            }
            for group in self.groups
        ]
        notes = [printable(f"{name} failed: {cause}") for name, cause in causes.items()]
        return Table(self.title, [*self.names, *map(printable, causes)], groups, self.notes + notes)


def _interval(row: Row) -> str:
    if row["delta_ci"] == [-1, 1]:
        return "too few users"
    return "{:+.4f} {:+.4f}".format(*row["delta_ci"])


def _with_reach(value: float | None, interval: list[float] | None, form: str, reach: str) -> str:
    if value is None:
        return ""
    return format(value, form) + (
        f" ±{format(interval[1] - value, reach).removesuffix('%')}" if interval else ""
    )


def _time(row: Row) -> str:
    return printable(f"{row['latency_ratio']:.2f}× {row['latency_judgement']}")


def _engine(row: Row) -> str:
    on_gpu = f"+GPU({row['gpu_layers']})" if row.get("gpu_layers") else ""
    return printable(f"{row.get('engine') or ''}{on_gpu}")


def table_of(rows: list[Row], notes: list[str], margin: float = 0) -> Table:
    """`rows` are summaries, with or without what a comparison adds."""
    engine = next((row["engine"] for row in rows if row.get("engine")), None)

    def cells(key: str, form: str | Callable[[Any], str] = "{}") -> list[str]:
        write = form.format if isinstance(form, str) else form
        return ["" if row.get(key) is None else printable(write(row.get(key))) for row in rows]

    def latencies(percentile: str) -> list[str]:
        timed = cells("latency_ms", lambda took: milliseconds(took[percentile]))
        marks = (
            "*" * (row.get("engine") not in (None, engine)) + "~" * shares_the_machine(row)
            for row in rows
        )
        return [mark + cell for mark, cell in zip(marks, timed, strict=True)]

    quality = {
        name: [f"{row['metrics'][name]:.4f}" if name in row["metrics"] else "" for row in rows]
        for name in map(str, shown_metrics(rows[0]["protocol"]))
    }
    metric = str(primary_of(rows[0]["protocol"]))
    quality["over seeds"] = cells(
        "over_seeds", lambda of: "{mean:.4f} ±{sd:.4f}".format(**of[metric])
    )
    quality["Δ"] = cells("delta", "{:+.4f}")
    quality["95% interval"] = [_interval(row) if "delta" in row else "" for row in rows]
    list_agreement = {
        "judgement": cells("judgement"),
        "expected": [
            _with_reach(row.get("expected_retained"), row.get("expected_retained_ci"), ".1%", ".1%")
            for row in rows
        ],
        "overlap": cells("overlap", "{:.0%}"),
        "log p": cells("mean_target_score", "{:.2f}"),
        "Δ log p": [
            _with_reach(
                row.get("target_score_delta"), row.get("target_score_delta_ci"), "+.2f", ".2f"
            )
            for row in rows
        ],
        "coverage": cells("coverage", "{:.1%}"),
    }
    cost = {
        "file": cells("file_bytes", amount_of_bytes),
        "memory": cells("peak_rss_bytes", amount_of_bytes),
        "p50 ms": latencies("p50"),
        "p95 ms": latencies("p95"),
        "time": [_time(row) if "latency_ratio" in row else "" for row in rows],
        "engine": [_engine(row) for row in rows],
    }
    groups = [{h: c for h, c in g.items() if any(c)} for g in (quality, list_agreement, cost)]
    legend = " ".join(text for h, text in _LEGEND.items() if any(h in group for group in groups))
    notes = [
        legend.format(margin=100 * margin, metric=metric),
        *notes_on(rows),
        *notes,
    ]
    names = [printable(row["name"]).replace("\n", " ") for row in rows]
    return Table(_title(rows), names, [*filter(None, groups)], [printable(n) for n in notes if n])


def _title(rows: list[Row]) -> str:
    dataset = rows[0]["dataset"]
    counts = sorted({row["users"] for row in rows})
    users = f"{counts[0]:,}" + (f" to {counts[-1]:,}" if len(counts) > 1 else "")
    stated = {row["protocol"]["exclude_seen"] for row in rows} - {None}
    seen = ("excluded" if True in stated else "kept") if stated else "as the lists have them"
    if stated and any(row["protocol"]["exclude_seen"] is None for row in rows):
        seen += " where known"
    by, candidates = dataset.get("held_out_by"), rows[0]["protocol"].get("candidates")
    target = {None: "target", "given": "target of a given split", "order": "order"}.get(
        by, f"order by {by}"
    )
    among = f", among {candidates if isinstance(candidates, int) else 'listed'} candidates"
    return printable(
        f"{dataset['name']}{' (synthetic)' * dataset['synthetic']}: {users} "
        f"{'cases' if 'distinct_users' in rows[0] else 'users'}, "
        f"{rows[0]['protocol']['split']} {target}, seen items {seen}{among * bool(candidates)}"
    )
