"""edge-rec compare"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

from edge_rec.cli.options import Json
from edge_rec.cli.tables import runs_view
from edge_rec.cli.terminal import show


def command(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Run folders. The first is the reference.")
    ],
    json: Json = False,
) -> None:
    """Set runs side by side, each paired user by user with the first."""
    from edge_rec.report.compare import compare

    result = compare(runs)
    show(result, json, partial(runs_view, result["runs"], result["notes"]))
