from typing import Any

from rich.console import Group
from rich.table import Table

from edge_rec.cli.options import DataArgument, Index, Json
from edge_rec.cli.terminal import plain, show
from edge_rec.data.inspection import inspect, remarks_on
from edge_rec.data.sources import load_dataset

# A key, the key of its whole, what it counts, and why it misleads.
_CAUTIONS = (
    ("targets_tied_in_time", "targets", "test targets tie in time", "the file's order chose them"),
    ("targets_in_history", "targets", "are already in the history", "--exclude-seen misses them"),
    ("targets_not_in_training", "targets", "never occur in training", "few models can hit them"),
    ("targets_not_in_catalogue", "targets", "are new items", "they count as misses"),
    ("items_without_title", "items", "items have no title", "a title prompt has only the id"),
    ("items_sharing_title", "items", "share a title", "titles cannot tell them apart"),
    ("items_sharing_code", "items", "share a code", "codes cannot tell them apart"),
)


def command(data: DataArgument, index: Index = None, json: Json = False) -> None:
    """Show a dataset's size, and anything in it that could distort results."""
    result = inspect(load_dataset(data, index).with_texts(needed=False))
    show(result, json, lambda _: inspection_view(result))


def inspection_view(result: dict[str, Any]) -> Group:
    cautions = Table.grid(padding=(0, 1))
    for justify in ("right", "right", "left", "left"):
        cautions.add_column(justify=justify)
    for key, whole, what, why in _CAUTIONS:
        if (count := result[key]) is None:
            cautions.add_row("unknown", "", what, style="dim")
        else:
            share = f"{count / max(result[whole], 1):.1%}"
            cautions.add_row(f"{count:,}", share, what, plain(f" {why}" if count else "", "dim"))
    size = "{users:,} users, {items:,} items, {interactions:,} interactions".format(**result)
    lengths = "Items per user: {min} to {max:,}, median {median:g}, mean {mean:.1f}, p95 {p95:,}"
    if result["held_out_by"] != "item":
        size += " to train on. {cases:,} test cases, held out by: {held_out_by}".format(**result)
    return Group(
        plain(f"{result['name']}{' (synthetic)' * result['synthetic']}: {size}", "bold"),
        plain(lengths.format(**result["lengths"])),
        plain(f"In training, {result['repeat_share']:.0%} of the items are repeats.\n"),
        cautions,
        *(plain(f"\n{remark}") for remark in remarks_on(result)),
    )
