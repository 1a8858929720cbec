"""edge-rec eval"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_rec.cli import options as flags
from edge_rec.cli.tables import run_view
from edge_rec.cli.terminal import show
from edge_rec.data.sources import load_dataset
from edge_rec.prompts.spec import PromptOptions
from edge_rec.runtime.options import EXACT_TOKENS, LIST_TOKENS, SearchName, ServingOptions


@flags.with_spec_flags
def command(
    model: Annotated[str, Argument(metavar="MODEL", help="A GGUF file, popularity or markov.")],
    *,
    data: flags.Data,
    out: Annotated[Path, Option(help="The run folder to write, or to resume.")],
    users: flags.Users = None,
    search: Annotated[
        SearchName,
        Option(help="Beam or exact search, a list in free text, or one held to the catalogue."),
    ] = "beam",
    beams: flags.Beams = ServingOptions.beams,
    exact_tokens: Annotated[
        int, Option(min=1, help="The most tokens that exact search adds to its beam's.")
    ] = EXACT_TOKENS,
    list_template: Annotated[
        str | None,
        Option(callback=flags.with_newlines, help="The whole prompt that asks for a list."),
    ] = None,
    list_tokens: Annotated[int, Option(min=1, help="The most tokens of a list.")] = LIST_TOKENS,
    engine: flags.Engine = None,
    threads: flags.Threads = None,
    gpu_layers: Annotated[
        int, Option(min=0, max=9999, help="Layers that the llama engine gives to Metal or CUDA.")
    ] = 0,
    workers: flags.Workers = None,
    batch: flags.Batch = 1,
    scheduler: flags.Scheduler = None,
    minutes: Annotated[
        float | None, flags.minutes_flag("Stop within this time, with a smaller sample.")
    ] = None,
    exclude_seen: flags.ExcludeSeen = False,
    split: flags.SplitName = "test",
    prompt: PromptOptions,
    index: flags.Index = None,
    seed: flags.Seed = 0,
    json: flags.Json = False,
) -> None:
    """Measure a model's ranking quality, latency and memory on this machine."""
    from edge_rec.evaluate.evaluate import evaluate
    from edge_rec.evaluate.options import EvalProtocol, ExecutionOptions

    protocol = EvalProtocol(
        split=split,
        users=users,
        seed=seed,
        exclude_seen=exclude_seen,
        search=search,
        beams=beams,
        exact_tokens=exact_tokens,
        list_template=list_template,
        list_tokens=list_tokens,
    )
    execution = ExecutionOptions(
        engine, threads, gpu_layers, workers or 1, batch, scheduler, minutes
    )
    dataset = load_dataset(data, index)
    summary = evaluate(model, dataset, out, protocol=protocol, prompt=prompt, execution=execution)
    show(summary, json, partial(run_view, summary))
