"""edge-rec prepare"""

from pathlib import Path
from typing import Annotated

from rich.console import Group
from typer import Argument, Option

from edge_rec.cli.inspect import inspection_view
from edge_rec.cli.options import Json
from edge_rec.cli.terminal import plain, show
from edge_rec.data.raw.options import PrepareOptions


def command(
    logs: Annotated[
        list[Path], Argument(metavar="LOG...", help="Who took what when, in any usual format.")
    ],
    *,
    out: Annotated[Path, Option(help="The dataset folder to write.")],
    preparation: PrepareOptions,
    json: Json = False,
) -> None:
    """Turn a downloaded or exported log into a dataset, and say what was done to it."""
    from edge_rec.data.prepare import account_of, prepare

    result = prepare(logs, out, preparation)
    lines = [*account_of(result), f"Wrote {out}.\n"]
    show(result, json, lambda _: Group(*map(plain, lines), inspection_view(result)))
