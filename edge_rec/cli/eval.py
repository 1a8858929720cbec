"""edge-rec eval"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_rec.cli import options as flags
from edge_rec.cli.tables import run_view
from edge_rec.cli.terminal import show
from edge_rec.data.sources import load_dataset
from edge_rec.prompts.spec import SpecRequest
from edge_rec.runtime.options import LIST_TOKENS, Search, Serving


@flags.with_spec_flags
def command(
    model: Annotated[str, Argument(metavar="MODEL", help="A GGUF file, popularity or markov.")],
    *,
    data: flags.Data,
    out: Annotated[Path, Option(help="The run folder to write.")],
    users: flags.Users = None,
    search: Annotated[
        Search, Option(help="Beam search, a list in free text, or a list held to the catalogue.")
    ] = "beam",
    beams: flags.Beams = Serving.beams,
    list_template: Annotated[
        str | None,
        Option(callback=flags.with_newlines, help="The whole prompt that asks for a list."),
    ] = None,
    list_tokens: Annotated[int, Option(min=1, help="The most tokens of a list.")] = LIST_TOKENS,
    engine: flags.Engine = None,
    threads: flags.Threads = None,
    exclude_seen: flags.ExcludeSeen = False,
    split: flags.SplitName = "test",
    request: SpecRequest,
    index: flags.Index = None,
    seed: flags.Seed = 0,
    json: flags.Json = False,
) -> None:
    """Measure a model's ranking quality, latency and memory on this machine."""
    from edge_rec.evaluate.evaluate import evaluate
    from edge_rec.evaluate.protocol import Protocol

    protocol = Protocol(
        split=split,
        users=users,
        seed=seed,
        exclude_seen=exclude_seen,
        search=search,
        beams=beams,
        list_template=list_template,
        list_tokens=list_tokens,
    )
    dataset = load_dataset(data, index)
    summary = evaluate(
        model, dataset, out, protocol=protocol, request=request, engine=engine, threads=threads
    )
    show(summary, json, partial(run_view, summary))
