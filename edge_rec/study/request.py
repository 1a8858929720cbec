"""The arguments of `edge-rec run`: which kind of input they name, and which flags go with it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edge_rec.core.errors import UserError
from edge_rec.core.flag import flag_name
from edge_rec.data.lcrec import sequence_files
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.evaluation.options import FEWEST_ROUNDS, EvalProtocol
from edge_rec.prompts.options import PromptOptions
from edge_rec.report.budgets import Budgets
from edge_rec.report.compare import Comparison
from edge_rec.report.datasets import DatasetsComparison
from edge_rec.runtime.files.gguf_file import is_gguf
from edge_rec.study.datasets_file import read_studies
from edge_rec.study.finished import is_finished_study, pack_finished
from edge_rec.study.folder import record_datasets
from edge_rec.study.pack import MANIFEST
from edge_rec.study.progress import Watcher
from edge_rec.study.results import compare_any
from edge_rec.study.run import (
    dry_run,
    dry_run_datasets,
    pack_study,
    run_datasets,
    run_pack,
    run_study,
    write_tables,
)
from edge_rec.study.study_file import (
    BudgetTable,
    ModelTable,
    RunOptions,
    Study,
    StudyFile,
    checked_study,
    stem_of,
)

_Result = Comparison | DatasetsComparison | dict[str, Any]


@dataclass(frozen=True)
class Request:
    sources: list[Path]
    data: str | None
    index: Path | None
    out: Path | None
    pack: Path | None
    minutes: float | None
    all_data: bool
    dry_run: bool
    preparation: PrepareOptions
    prompt: PromptOptions
    protocol: EvalProtocol
    options: RunOptions

    @property
    def changes_model(self) -> bool:
        return bool(self.all_data or self.prompt.given or self.preparation != PrepareOptions())

    @property
    def changes_inputs(self) -> bool:
        return bool(self.data or self.index or self.changes_model)


def run_request(request: Request, watch: Watcher) -> _Result:
    """Return the comparison, or else the JSON of --pack or of --dry-run."""
    source, options, pack = _source_of(request), request.options, request.pack
    if pack and options.hosts:
        raise UserError("--on sends the files itself, so leave out --pack.")
    if pack and request.all_data:
        raise UserError(
            "A model of --all-data cannot be evaluated. Finish the study first, and then: "
            "edge-rec run FOLDER --pack PACK"
        )
    is_pack, is_input = (source / MANIFEST).exists(), _is_model_or_dataset(source)
    if is_finished_study(source) and not (is_pack or is_input):
        return _pack_finished(source, request)
    if source.is_dir() and not request.data and (is_pack or not is_input):
        return _run_pack(source, request, watch)

    if source.suffix.lower() == ".toml":
        return _run_file(source, request, watch)
    study, name = _usual_study(source, request)
    return _run_one(study, request.out or Path("out") / name, request, watch)


def _run_file(source: Path, request: Request, watch: Watcher) -> _Result:
    """Run a TOML file's study. If it has [[dataset]] tables, --data may choose one of them."""
    options = request.options
    read, out = read_studies(source, options), request.out or Path("out") / source.stem
    settings = {
        "data": request.data and isinstance(read, Study),
        "index": request.index,
        "minutes": request.minutes,
        "all_data": request.all_data,
        "threads": options.execution.threads,
    }
    refused = [name for name, given in settings.items() if given]
    for group in (request.preparation, request.prompt, request.protocol):
        refused += group.model_dump(exclude_defaults=True)
    if refused:
        raise UserError(f"{flag_name(refused[0])} is not for a TOML file. Set it in {source}.")
    if isinstance(read, Study):
        return _run_one(read, out, request, watch)
    if not (request.data or request.pack or options.checkpoints or options.latency_from):
        return dry_run_datasets(read, watch) if request.dry_run else run_datasets(read, out, watch)
    if not (name := {name.lower(): name for name in read}.get((request.data or "").lower())):
        cause = "--pack, --variant and --latency-from are for one dataset."
        if request.data:
            cause = f"{source} has no dataset {request.data!r}."
        raise UserError(f"{cause} Pass --data with one of: {', '.join(read)}.")
    if not request.dry_run:
        record_datasets(out, {name: each.published for name, each in read.items()})
    if isinstance(result := _run_one(read[name].study, out / name, request, watch), Comparison):
        write_tables(compare_any([out], Budgets(), None, None), out)
    return result


def _run_one(study: Study, out: Path, request: Request, watch: Watcher) -> _Result:
    options, pack = request.options, request.pack
    if pack and study.other_seeds:
        raise UserError("A pack holds the models of one seed. Give the study one.")
    if pack and options.budgets.are_set and not study.searches:
        raise UserError(
            "--pack takes no budgets. Pass --max-size and the others to `edge-rec run PACK` on "
            "the device."
        )
    if pack and study.latency_from:  # The search needs the device's runs of this pack first.
        study = replace(study, budgets=Budgets(), latency_from=None, searches=False)
    if request.dry_run:
        return dry_run(study, watch)
    return pack_study(study, out, pack, watch) if pack else run_study(study, out, watch)


def _source_of(request: Request) -> Path:
    sources = request.sources
    for source in sources:
        is_name = len(sources) == 1 and (request.data or source.stem == str(source))
        if not source.exists() and not is_name:
            raise UserError(f"{source} does not exist. For a model on Hugging Face, add --data.")
        if len(sources) > 1 and (source.is_dir() or source.suffix.lower() == ".toml"):
            raise UserError(f"Only the files of a log can be several, and {source} is not one.")
    return sources[0].parent if sources[0].name == MANIFEST else sources[0]


def _is_model_or_dataset(folder: Path) -> bool:
    """Tell whether a folder is a checkpoint or a dataset, and no pack that lost its manifest."""
    is_dataset = bool(sequence_files(folder)) and not any(folder.glob("*.gguf"))
    return is_dataset or any(folder.glob("*config.json"))


def _pack_finished(folder: Path, request: Request) -> dict[str, Any]:
    options = replace(request.options, execution=RunOptions.execution, device="cpu")
    changes_rows = request.protocol != EvalProtocol() or options != RunOptions()
    others = request.changes_model or request.minutes or request.out or request.dry_run
    if not request.pack or changes_rows or others:
        raise UserError(
            f"{folder} is a finished study, which takes only --pack. For anything else, "
            "repeat the command that made it."
        )
    return pack_finished(folder, request.pack, request.data, request.index)


def _run_pack(pack: Path, request: Request, watch: Watcher) -> Comparison:
    options = request.options
    builds = any((options.latency_from, options.keep_vocab, options.checkpoints))
    builds |= options.device != "cpu"
    if request.pack or request.dry_run or request.changes_inputs or builds:
        raise UserError(f"Those flags are for building, and {pack} is a folder: a pack.")
    options = replace(options, execution=options.execution.replace(minutes=request.minutes))
    out = request.out or Path("out") / f"{pack.resolve().name}-runs"
    return run_pack(pack, out, watch, request.protocol, options)


def _usual_study(source: Path, request: Request) -> tuple[Study, str]:
    """Return the study that the flags describe, and a name for its folder."""
    settings, name = _inputs_of(source, request)
    given = {
        "index": request.index,
        "prompt": request.prompt,
        "protocol": request.protocol,
        "budgets": BudgetTable(minutes=request.minutes),
    }
    options = replace(request.options, picks_users=True)
    return checked_study(settings.model_copy(update=given), options=options), name


def _inputs_of(source: Path, request: Request) -> tuple[StudyFile, str]:
    """Return the study that names a log, a model with its dataset, or a dataset."""
    data, name = request.data, source.resolve().name
    is_model = is_gguf(source) or any(
        (source / f"{kind}config.json").exists() for kind in ("", "adapter_")
    )
    trained = ModelTable.from_flags({"minutes": request.minutes, "all_data": request.all_data})
    if source.is_file() and not is_model:
        if data:
            raise UserError(f"With --data, name a model. {source} is not a GGUF file.")
        settings = StudyFile(log=request.sources, prepare=request.preparation, model=trained)
        # The name has the log's folder, since many logs are called ratings.csv.
        return settings, f"{source.resolve().parent.name}-{stem_of(source)}"
    if request.preparation != PrepareOptions():
        raise UserError(f"Those flags are for a raw log, and {source} is not a file of one.")
    if not data:
        if is_model:
            raise UserError(f"{source} is a model. Name its dataset with --data.")
        return StudyFile(data=str(source), model=trained), name
    if request.all_data:
        raise UserError("A MODEL is used as it is. --all-data is for one that `run` trains.")
    settings = StudyFile(data=data, model=ModelTable(checkpoint=str(source)), rounds=FEWEST_ROUNDS)
    return settings, f"{name.removesuffix('.gguf')}-{Path(data).resolve().name}"
