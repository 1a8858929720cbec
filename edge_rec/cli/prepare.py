"""edge-rec prepare"""

from functools import partial
from pathlib import Path
from typing import Annotated

from rich.console import Group
from typer import Argument, Option

from edge_rec.cli.inspect import inspection_view
from edge_rec.cli.options import Json
from edge_rec.cli.terminal import plain, show
from edge_rec.core.errors import UserError
from edge_rec.data.raw.options import PrepareOptions

_part = partial(Option, metavar="FILE", rich_help_panel="An existing train/test split")


def command(
    logs: Annotated[
        list[Path] | None,
        Argument(metavar="LOG...", help="Rows of user, item and time: CSV, JSON Lines and more."),
    ] = None,
    *,
    out: Annotated[Path, Option(help="The dataset folder to write.")],
    train: Annotated[Path | None, _part(help="Its training rows, in place of LOG.")] = None,
    valid: Annotated[Path | None, _part(help="Its validation rows.")] = None,
    test: Annotated[Path | None, _part(help="Its test rows. Each is one case.")] = None,
    preparation: PrepareOptions,
    json: Json = False,
) -> None:
    """Turn a log of purchases or ratings into a dataset."""
    from edge_rec.data.given_split import SplitFiles
    from edge_rec.data.prepare import account_of, prepare, prepare_split

    if logs and not (train or valid or test):
        result = prepare(logs, out, preparation)
    elif train and test and not logs:
        result = prepare_split(SplitFiles(train, valid, test), out, preparation)
    else:
        raise UserError("Name either the files of a log, or a given split's --train and --test.")
    lines = [*account_of(result), f"Wrote {out}.\n"]
    show(result, json, lambda _: Group(*map(plain, lines), inspection_view(result)))
