"""edge-rec recommend"""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich.console import Group
from typer import Argument, Option

from edge_rec.cli.options import Beams, Engine, ExcludeSeen, Json, Threads
from edge_rec.cli.tables import items_view
from edge_rec.cli.terminal import plain, show
from edge_rec.runtime.options import Serving

log = logging.getLogger(__name__)


def command(
    model: Annotated[Path, Argument(metavar="FILE.gguf", help="A file that `convert` wrote.")],
    history: Annotated[list[str], Argument(metavar="ITEM...", help="Item ids, oldest first.")],
    k: Annotated[int, Option("-k", min=1, help="How many items to recommend.")] = Serving.k,
    exclude_seen: ExcludeSeen = False,
    beams: Beams = Serving.beams,
    engine: Engine = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Recommend items for one history, from a GGUF file and nothing else."""
    from edge_rec.runtime.bundle import read_bundle
    from edge_rec.runtime.gguf_file import read_gguf
    from edge_rec.runtime.recommender import Recommender

    file = read_gguf(model)
    bundle = read_bundle(file)
    with Recommender(file, bundle.prompter, Serving(engine, threads, beams, k)) as recommender:
        ranking = recommender.rank(history, exclude_seen=exclude_seen)
    if ranking.prompt.dropped:
        log.warning("The %d oldest items did not fit the context.", ranking.prompt.dropped)
    items = [asdict(item) for item in ranking.items]
    synthetic = bool(bundle.provenance.get("synthetic"))
    notes = [plain("The catalogue is synthetic.", "dim")] if synthetic else []
    show({"items": items, "synthetic": synthetic}, json, lambda _: Group(items_view(items), *notes))
