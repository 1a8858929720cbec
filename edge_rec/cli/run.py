"""edge-rec run"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_rec.cli.options import Json
from edge_rec.cli.tables import runs_view
from edge_rec.cli.terminal import show


def command(
    study: Annotated[Path, Argument(metavar="STUDY.toml", help="Data, model and variants.")],
    out: Annotated[
        Path | None, Option(help="The folder for all that is built.", show_default="out/STUDY")
    ] = None,
    json: Json = False,
) -> None:
    """Take a study from its data to the comparison table, skipping what is already done."""
    from edge_rec.study.run import run_study

    result = run_study(study, out or Path("out") / study.stem)
    show(result, json, partial(runs_view, result["runs"], result["notes"]))
