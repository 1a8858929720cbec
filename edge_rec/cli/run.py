"""edge-rec run"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from edge_rec.cli.budgets import NOTHING_FITS, MaxLatency, MaxLoss, MaxMemory, MaxSize
from edge_rec.cli.options import Json, Only
from edge_rec.cli.study_progress import watch
from edge_rec.cli.tables import comparison_view
from edge_rec.cli.terminal import plain, show
from edge_rec.core.errors import UserError
from edge_rec.core.text import amount_of_bytes
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.evaluate.options import EvalProtocol, ExecutionOptions
from edge_rec.prompts.options import PromptOptions
from edge_rec.report.budgets import Budgets


def command(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="STUDY.toml|LOG...|PACK",
            help="A study, a raw log for the usual study, or a folder that --pack wrote.",
        ),
    ],
    *,
    out: Annotated[
        Path | None, Option(help="The folder for all that is built.", show_default="out/NAME")
    ] = None,
    pack: Annotated[
        Path | None, Option(help="Only build, and write this folder for a device to evaluate.")
    ] = None,
    minutes: Annotated[
        float | None, Option(help="For a log, the time to train. For a pack, each row's time.")
    ] = None,
    prompt: Annotated[PromptOptions, Only("item_format")],
    protocol: Annotated[EvalProtocol, Only("users", "cutoffs", "metric", "candidates")],
    execution: Annotated[ExecutionOptions, Only("threads", "workers", "scheduler")],
    preparation: PrepareOptions,
    max_size: MaxSize = None,
    max_memory: MaxMemory = None,
    max_latency: MaxLatency = None,
    max_loss: MaxLoss = None,
    json: Json = False,
) -> None:
    """Take a study, a raw log or a pack to the comparison table, skipping what is already done."""

    from edge_rec.study.pack import MANIFEST
    from edge_rec.study.run import pack_study, run_pack, run_study
    from edge_rec.study.study_file import ModelTable, StudyFile, checked_study, read_study

    for source in sources:
        if not source.exists():
            raise UserError(f"{source} does not exist. Name a study, a raw log or a pack.")
        if len(sources) > 1 and (source.is_dir() or source.suffix.lower() == ".toml"):
            raise UserError(f"Only the files of a log can be several, and {source} is not one.")
    source = sources[0].parent if sources[0].name == MANIFEST else sources[0]

    builds = prompt.given or preparation != PrepareOptions()
    budgets = Budgets(max_size, max_memory, max_latency, max_loss)
    if pack and budgets != Budgets():
        raise UserError("Budgets are for the device. Pass them there, to `run PACK`.")
    model = ModelTable.from_flags({"minutes": minutes})
    if source.is_dir():
        if pack or builds:
            raise UserError(f"Those flags are for building, and {source} is a folder: a pack.")
        out = out or Path("out") / f"{source.resolve().name}-runs"
        comparison = run_pack(
            source, out, watch, protocol, execution.replace(minutes=minutes), budgets
        )
    else:
        if source.suffix.lower() != ".toml":
            again = ("buy-again",) if preparation.keep_repeats else ()
            study = checked_study(
                StudyFile(
                    baselines=("popularity", "markov", *again),
                    log=sources,
                    prepare=preparation,
                    model=model,
                    prompt=prompt,
                    protocol=protocol,
                )
            )
        elif builds or minutes or protocol != EvalProtocol() or execution.threads:
            raise UserError(
                f"Those flags are for a raw log or a pack. A study sets them in its file, {source}."
            )
        else:
            study = read_study(source)
        name = Path(source.name.removesuffix(".gz")).stem
        if study.settings.log:  # Many logs are called ratings.csv.
            name = f"{source.resolve().parent.name}-{name}"
        out = out or Path("out") / name
        if pack:
            result = pack_study(study, out, pack, watch)
            text = (
                f"Wrote {pack}: {result['models']} models, {amount_of_bytes(result['bytes'])}. "
                f"Copy it to the device, and there: edge-rec run {pack.resolve().name}"
            )
            show(result, json, lambda _: plain(text))
            return
        comparison = run_study(study, out, watch, execution, budgets)
    show(comparison.as_json(), json, partial(comparison_view, comparison))
    if comparison.verdict["fits"] is False:
        raise Exit(NOTHING_FITS)
