"""edge-rec time"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_rec.cli.options import Data, Index, Json, Threads
from edge_rec.cli.tables import comparison_view
from edge_rec.cli.terminal import show
from edge_rec.data.sources import load_dataset
from edge_rec.evaluate.options import FEWEST_ROUNDS, ROUNDS
from edge_rec.report.budgets import Budgets


def command(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Run folders. The first is the reference.")
    ],
    *,
    data: Data,
    rounds: Annotated[
        int, Option(min=FEWEST_ROUNDS, max=1000, help="How many turns each model gets.")
    ] = ROUNDS,
    threads: Threads = None,
    index: Index = None,
    json: Json = False,
) -> None:
    """Time the runs' models in turns on this machine, keep that with the runs, and compare them."""
    from edge_rec.evaluate.timing import time_runs
    from edge_rec.report.compare import compare

    time_runs(runs, load_dataset(data, index), threads, rounds)
    comparison = compare(runs, Budgets())
    show(comparison.as_json(), json, partial(comparison_view, comparison))
