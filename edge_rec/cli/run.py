"""edge-rec run"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_rec.cli.board import watch
from edge_rec.cli.log_options import with_log_flags
from edge_rec.cli.options import Json, Minutes, Users
from edge_rec.cli.tables import comparison_view
from edge_rec.cli.terminal import show
from edge_rec.core.errors import UserError
from edge_rec.data.raw.options import Preparation


@with_log_flags
def command(
    source: Annotated[
        Path, Argument(metavar="STUDY.toml|LOG", help="A study, or a raw log for the usual one.")
    ],
    *,
    out: Annotated[
        Path | None, Option(help="The folder for all that is built.", show_default="out/NAME")
    ] = None,
    minutes: Minutes = None,
    users: Users = None,
    preparation: Preparation,
    json: Json = False,
) -> None:
    """Take a study or a raw log to the comparison table, skipping what is already done."""
    from edge_rec.study.plan import read_study, study_of_log
    from edge_rec.study.run import run_study

    if source.suffix.lower() != ".toml":
        study = study_of_log(source, preparation, minutes, users)
    elif minutes or users or preparation != Preparation():
        raise UserError(f"Those flags are for a raw log. A study sets them in its file, {source}.")
    else:
        study = read_study(source)
    name = Path(source.name.removesuffix(".gz")).stem
    if study.settings.log:  # Many logs are called ratings.csv.
        name = f"{source.resolve().parent.name}-{name}"
    comparison = run_study(study, out or Path("out") / name, watch)
    show(comparison.as_json(), json, partial(comparison_view, comparison))
