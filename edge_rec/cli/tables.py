"""Comparisons and recommendations as tables."""

from collections.abc import Callable
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from edge_rec.cli.terminal import plain

Row = dict[str, Any]
Columns = dict[str, Callable[[Row], str | None]]
"""A heading, and how a run fills the cell under it. None is an empty cell."""

_ONE_TABLE_FROM = 150


def megabytes(size: int | None) -> str | None:
    return None if size is None else f"{size / 1e6:.{1 if size < 1e7 else 0}f} MB"


def _milliseconds(row: Row, percentile: str) -> str | None:
    if "latency_ms" not in row:
        return None
    took = row["latency_ms"][percentile]
    return f"{took:.{2 if took < 10 else 1 if took < 100 else 0}f}"


def _interval(row: Row) -> str | None:
    if "delta_ci" not in row:
        return None
    return "too few users" if row["too_few_users"] else "{:+.4f} {:+.4f}".format(*row["delta_ci"])


def _metric(name: str) -> Callable[[Row], str]:
    return lambda row: f"{row['metrics'][name]:.4f}"


def _optional(key: str, form: str) -> Callable[[Row], str | None]:
    return lambda row: None if row.get(key) is None else format(row[key], form)


_QUALITY: Columns = {name: _metric(name) for name in ("HR@5", "HR@10", "NDCG@5", "NDCG@10")}
_QUALITY |= {"Δ": _optional("delta", "+.4f"), "95% interval": _interval}
_COST: Columns = {
    "overlap": _optional("overlap", ".0%"),
    "log p": _optional("mean_target_score", ".2f"),
    "file": lambda row: megabytes(row.get("file_bytes")),
    "memory": lambda row: megabytes(row.get("peak_rss_bytes")),
    "p50 ms": lambda row: _milliseconds(row, "p50"),
    "p95 ms": lambda row: _milliseconds(row, "p95"),
    "engine": _optional("engine", ""),
}
_LEGEND = {
    "Δ": "Δ: NDCG@10 against the first row, paired by user.",
    "overlap": "Overlap: the top 10's share in common with the first row's.",
    "log p": "Log p: the held-out item's mean log-probability.",
    "memory": "Memory: the serving process's peak.",
}


def _new_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def _filled(columns: Columns, rows: list[Row]) -> Columns:
    return {heading: cell for heading, cell in columns.items() if any(map(cell, rows))}


def _table(columns: Columns, rows: list[Row]) -> Table:
    table = _new_table()
    table.add_column("run", overflow="fold")
    for heading in columns:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        name = row.get("name", row["model"])
        table.add_row(plain(name), *(plain(cell(row) or "") for cell in columns.values()))
    return table


def _heading(rows: list[Row]) -> Text:
    dataset = rows[0]["dataset"]
    counts = sorted({row["users"] for row in rows})
    users = f"{counts[0]:,}" + (f" to {counts[-1]:,}" if len(counts) > 1 else "")
    stated = {row["protocol"]["exclude_seen"] for row in rows} - {None}
    seen = ("excluded" if True in stated else "kept") if stated else "as the lists have them"
    return plain(
        f"{dataset['name']}{' (synthetic)' * dataset['synthetic']}: {users} users, "
        f"{rows[0]['protocol']['split']} target, seen items {seen}",
        "bold",
    )


def runs_view(rows: list[Row], notes: list[str], width: int) -> RenderableType:
    """One table where it fits, and otherwise quality above cost."""
    quality, cost = _filled(_QUALITY, rows), _filled(_COST, rows)
    parts = [quality | cost] if width >= _ONE_TABLE_FROM or not cost else [quality, cost]
    legend = " ".join(text for heading, text in _LEGEND.items() if heading in quality | cost)
    shown: list[RenderableType] = [_heading(rows), ""]
    for columns in parts:
        shown += [_table(columns, rows), ""]
    notes = [legend, *_shared_paths(rows[0]), *map(_parse_figures, rows), *notes]
    shown += [plain(note, "dim") for note in notes if note]
    return Group(*shown)


def _shared_paths(row: Row) -> list[str]:
    lenient = row.get("shared_path_metrics")
    if not lenient or lenient == row["metrics"]:
        return []
    return [
        "If items with the same code or title shared a rank, as in LC-Rec, the first row would "
        f"have HR@10 {lenient['HR@10']:.4f} and NDCG@10 {lenient['NDCG@10']:.4f}."
    ]


def _parse_figures(row: Row) -> str:
    if not (parse := row.get("parse")):
        return ""
    return (
        "{name}: of {lines:,} lines, {exact:.1%} were exact, {fuzzy:.1%} fuzzy (similarity of "
        "{fuzzy_threshold} or more), {unknown:.1%} unknown and {repeated:.1%} repeated. "
        "{short_lists:.0%} of users have a short list, {empty_lists:.0%} an empty one."
    ).format(name=row.get("name", row["model"]), **parse)


def items_view(items: list[Row], target: str | None = None) -> Table:
    table = _new_table()
    for heading in ("rank", "id", "title", "log p"):
        table.add_column(
            heading, justify="left" if heading == "title" else "right", overflow="fold"
        )
    for rank, item in enumerate(items, 1):
        title = plain(item["title"])
        if item["id"] == target:
            title.append("  (bought next)", "green")
        table.add_row(str(rank), plain(item["id"]), title, f"{item['score']:.2f}")
    return table
