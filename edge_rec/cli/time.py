"""edge-rec time"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from edge_rec.cli.options import Columns, Data, Index, Json
from edge_rec.cli.tables import show_comparison
from edge_rec.data.sources import load_dataset
from edge_rec.evaluate.options import TimeOptions
from edge_rec.report.budgets import Budgets


def command(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Run folders. The first is the reference.")
    ],
    *,
    data: Data,
    options: TimeOptions,
    index: Index = None,
    columns: Columns = None,
    json: Json = False,
) -> None:
    """Time several runs' models on this machine, interleaved, and compare them."""
    from edge_rec.evaluate.timing import time_runs
    from edge_rec.report.compare import compare

    time_runs(runs, load_dataset(data, index), options)
    comparison = compare(runs, Budgets())
    show_comparison(comparison, json, columns)
