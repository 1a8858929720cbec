from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_rec.cli.options import Data, Index, Json, Only
from edge_rec.cli.tables import run_view
from edge_rec.cli.terminal import show
from edge_rec.core.locking import reserved
from edge_rec.data.sources import load_dataset
from edge_rec.evaluation.options import EvalProtocol


def command(
    lists: Annotated[
        Path, Argument(metavar="LISTS", help="JSON Lines of user and items, or rows with scores.")
    ],
    *,
    data: Data,
    protocol: Annotated[
        EvalProtocol,
        Only(
            "protocol", "users", "split", "seed", "exclude_seen", "cutoffs", "metric", "candidates"
        ),
    ],
    listed_users: Annotated[
        bool, Option("--listed-users", help="Score only the users who have a line.")
    ] = False,
    out: Annotated[Path | None, Option(help="Also write a run folder, for `compare`.")] = None,
    index: Index = None,
    json: Json = False,
) -> None:
    """Score top-K lists that another system made."""

    from edge_rec.evaluation.given_lists.score import score

    with reserved(out):
        summary = score(lists, load_dataset(data, index), out, protocol, listed_users=listed_users)
    show(summary, json, partial(run_view, summary))
