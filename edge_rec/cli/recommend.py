"""edge-rec recommend"""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any

from rich.console import Group
from typer import Argument, Option

from edge_rec.cli.options import Json, Only
from edge_rec.cli.tables import items_view
from edge_rec.cli.terminal import plain, show
from edge_rec.core.errors import UserError
from edge_rec.core.reading import read_text
from edge_rec.evaluate.options import EvalProtocol, ExecutionOptions
from edge_rec.runtime.options import ServingOptions

log = logging.getLogger(__name__)

_MOST_NAMED = 20


def command(
    model: Annotated[Path, Argument(metavar="FILE.gguf", help="A file that `convert` wrote.")],
    history: Annotated[
        list[str] | None, Argument(metavar="ITEM...", help="Ids or titles, oldest first.")
    ] = None,
    *,
    k: Annotated[int, Option("-k", min=1, help="How many items to recommend.")] = ServingOptions.k,
    protocol: Annotated[
        EvalProtocol, Only("exclude_seen", "beams", "length_penalty", "prior_weight")
    ],
    execution: Annotated[ExecutionOptions, Only("engine", "threads")],
    allow: Annotated[
        Path | None, Option(help="Recommend only these items: an id or a title on each line.")
    ] = None,
    exclude: Annotated[Path | None, Option(help="Never recommend these, listed likewise.")] = None,
    stdin: Annotated[
        bool, Option("--stdin", help="Stay loaded, and answer each JSON line with one.")
    ] = False,
    json: Json = False,
) -> None:
    """Recommend items for a history, from a GGUF file and nothing else."""
    from edge_rec.runtime.requests import answer, serve
    from edge_rec.runtime.recommender import Recommender

    if stdin and history:
        raise UserError("With --stdin, histories come from there. Leave out the ITEM arguments.")
    if stdin and sys.stdin is None:
        raise UserError("--stdin reads requests from standard input, which is closed.")
    request: dict[str, Any] = {
        "k": k,
        "exclude_seen": protocol.exclude_seen,
        "allowed": _names(allow) if allow else None,
        "excluded": _names(exclude) if exclude else [],
    }
    with Recommender(
        model,
        engine=execution.engine,
        threads=execution.threads,
        beams=protocol.beams,
        length_penalty=protocol.length_penalty,
        prior_weight=protocol.prior_weight,
    ) as recommender:
        if stdin:
            serve(recommender, request, sys.stdin.buffer)
            return
        result = answer(recommender, request | {"history": history or []})
    _warn(result)
    notes = [plain("The catalogue is synthetic.", "dim")] if result["synthetic"] else []
    show(result, json, lambda _: Group(items_view(result["items"]), *notes))


def _names(path: Path) -> list[str]:
    return [name for line in read_text(path).split("\n") if (name := line.strip())]


def _warn(result: dict[str, Any]) -> None:
    for unknown in result["unknown"][:_MOST_NAMED]:
        meant = " or ".join(map(repr, unknown["suggestions"]))
        hint = f" Did you mean {meant}?" if meant else ""
        log.warning("Skipped %r, which is not in the catalogue.%s", unknown["name"], hint)
    if (more := len(result["unknown"]) - _MOST_NAMED) > 0:
        log.warning("Skipped %d more. --json names them all.", more)
    if result["fallback"]:
        log.warning("No known item is in the history, so these are the most popular items.")
    if result["dropped"]:
        log.warning("The %d oldest items did not fit the prompt.", result["dropped"])
