"""edge-rec run"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from edge_rec.cli.options import Columns, Index, Json, Only, TorchDevice
from edge_rec.cli.study_progress import watch
from edge_rec.cli.tables import show_comparison
from edge_rec.cli.terminal import plain, show
from edge_rec.core.errors import UserError
from edge_rec.core.text import amount_of_bytes
from edge_rec.data.lcrec import sequence_files
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.evaluation.options import EvalProtocol, ExecutionOptions
from edge_rec.prompts.options import PromptOptions
from edge_rec.report.budget_options import PANEL, BudgetOptions


def command(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="STUDY.toml|MODEL|DATA|LOG...|PACK",
            help="A study file, a model, a dataset, a raw log, a pack, or a study's folder.",
        ),
    ],
    *,
    data: Annotated[str | None, Option(help="With a MODEL: its dataset.")] = None,
    index: Index = None,
    out: Annotated[
        Path | None,
        Option(help="The output folder.", show_default="in out/, named after the input"),
    ] = None,
    on: Annotated[
        list[str] | None,
        Option(
            metavar="HOST", help="Measure latency and memory on this device, by ssh. May repeat."
        ),
    ] = None,
    pack: Annotated[
        Path | None, Option(help="Only build, and write this folder for a device to evaluate.")
    ] = None,
    minutes: Annotated[
        float | None,
        Option(help="The time to train, and again to search. For a pack, each row's time."),
    ] = None,
    all_data: Annotated[
        bool, Option("--all-data", help="After the verdict, refit on the held-out items too.")
    ] = False,
    rebuild: Annotated[
        bool, Option("--rebuild", help="Run every step again, even if it is up to date.")
    ] = False,
    device: TorchDevice = "cpu",
    prompt: PromptOptions,
    protocol: Annotated[
        EvalProtocol,
        Only(
            "protocol",
            "users",
            "split",
            "exclude_seen",
            "search",
            "beams",
            "scoring",
            "length_penalty",
            "prior_weight",
            "cutoffs",
            "metric",
            "candidates",
            "list_template",
            "list_tokens",
        ),
    ],
    execution: Annotated[ExecutionOptions, Only("threads", "workers", "scheduler")],
    preparation: PrepareOptions,
    limits: BudgetOptions,
    latency_from: Annotated[
        Path | None,
        Option(
            metavar="RUNS",
            help="A device's runs of this study's pack. The search then budgets for its speed.",
            rich_help_panel=PANEL,
        ),
    ] = None,
    columns: Columns = None,
    json: Json = False,
) -> None:
    """Build and compare a model's variants, or under budgets search for the best one."""

    from edge_rec.study.finished import is_finished_study, pack_finished
    from edge_rec.study.pack import MANIFEST
    from edge_rec.study.run import pack_study, run_pack, run_study
    from edge_rec.study.study_file import read_study
    from edge_rec.study.usual import usual_study

    for source in sources:
        is_name = len(sources) == 1 and (data or source.stem == str(source))
        if not source.exists() and not is_name:
            raise UserError(f"{source} does not exist. For a model on Hugging Face, add --data.")
        if len(sources) > 1 and (source.is_dir() or source.suffix.lower() == ".toml"):
            raise UserError(f"Only the files of a log can be several, and {source} is not one.")
    source = sources[0].parent if sources[0].name == MANIFEST else sources[0]

    changes_model = all_data or prompt.given or preparation != PrepareOptions()
    builds, budgets = data or index or changes_model, limits.as_budgets()
    is_pack = (source / MANIFEST).exists()
    if is_finished_study(source) and not (is_pack or _is_model_or_dataset(source)):
        changes_rows = protocol != EvalProtocol() or budgets.are_set or latency_from or rebuild
        if not pack or changes_model or changes_rows or minutes or out or on:
            raise UserError(
                f"{source} is a finished study, which takes only --pack. For anything else, "
                "repeat the command that made it."
            )
        return _show_pack(pack_finished(source, pack, data, index), json)
    if pack and on:
        raise UserError("--on sends the files itself, so leave out --pack.")
    if pack and all_data:
        raise UserError(
            "A model of --all-data cannot be evaluated. Finish the study first, and then: "
            "edge-rec run FOLDER --pack PACK"
        )
    if source.is_dir() and not data and (is_pack or not _is_model_or_dataset(source)):
        if pack or builds or latency_from or device != "cpu":
            raise UserError(f"Those flags are for building, and {source} is a folder: a pack.")
        out = out or Path("out") / f"{source.resolve().name}-runs"
        execution = execution.replace(minutes=minutes)
        comparison = run_pack(source, out, watch, protocol, execution, budgets, rebuild, on or ())
    else:
        if source.suffix.lower() != ".toml":
            study, name = usual_study(
                sources, data, index, minutes, all_data, preparation, prompt, protocol
            )
        elif builds or minutes or protocol != EvalProtocol() or execution.threads:
            raise UserError(
                f"Those flags are not for a TOML file. A study sets them in its file, {source}."
            )
        else:
            study, name = read_study(source), source.stem
        study = study.with_budgets(budgets, latency_from)
        study = study if device == "cpu" else study.on_torch_device(device)
        out = out or Path("out") / name
        if pack and budgets.are_set and not study.searches:
            raise UserError("Budgets are for the device. Pass them there, to `run PACK`.")
        if pack:
            return _show_pack(pack_study(study, out, pack, watch, rebuild), json)
        comparison = run_study(study, out, watch, execution, rebuild, on or ())
    return show_comparison(comparison, json, columns)


def _show_pack(result: dict[str, Any], json: bool) -> None:
    text = (
        f"Wrote {result['pack']}: {result['models']} models, {amount_of_bytes(result['bytes'])}. "
        f"Copy it to the device, and there: edge-rec run {Path(result['pack']).resolve().name}"
    )
    show(result, json, lambda _: plain(text))


def _is_model_or_dataset(folder: Path) -> bool:
    """Tell whether a folder is a checkpoint or a dataset, and no pack that lost its manifest."""
    return any(folder.glob("*config.json")) or (
        bool(sequence_files(folder)) and not any(folder.glob("*.gguf"))
    )
