"""edge-rec time"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

from edge_rec.cli.options import Data, Index, Json
from edge_rec.cli.tables import comparison_view
from edge_rec.cli.terminal import show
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
    json: Json = False,
) -> None:
    """Time the runs' models in turns on this machine, keep that with the runs, and compare them."""
    from edge_rec.evaluate.timing import time_runs
    from edge_rec.report.compare import compare

    time_runs(runs, load_dataset(data, index), options)
    comparison = compare(runs, Budgets())
    show(comparison.as_json(), json, partial(comparison_view, comparison))
