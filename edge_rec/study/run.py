"""`run` executes the steps of a study or a pack that are not done yet, and compares the rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_rec.core.errors import UserError, require_build_extra
from edge_rec.core.flag import flag_name
from edge_rec.core.locking import reserved
from edge_rec.data.dataset import Dataset
from edge_rec.evaluation.options import EvalProtocol, ExecutionOptions, Parallelism
from edge_rec.remote.device import Device, ready_devices
from edge_rec.report.budgets import Budgets
from edge_rec.report.compare import Comparison, compare
from edge_rec.report.render.notes import search_notes
from edge_rec.report.stats.device_rows import DeviceRuns, name_in_study
from edge_rec.runtime.bindings.ggml import ggml
from edge_rec.runtime.files.gguf_file import is_gguf
from edge_rec.runtime.search.free_text import check_writes_lists
from edge_rec.study.evaluation import Evaluation, evaluate_rows, requests_for
from edge_rec.study.folder import RECIPE, claimed, publish
from edge_rec.study.on_device import measure_rows, ship
from edge_rec.study.pack import read_pack, write_pack
from edge_rec.study.progress import Tracker, Watcher
from edge_rec.study.results import add_spread
from edge_rec.study.steps import DENSE, Evaluate
from edge_rec.study.study_file import Study, stem_of
from edge_rec.study.variants import Variant, as_toml

if TYPE_CHECKING:  # It imports torch, which a device lacks.
    from edge_rec.study.choose.search import SearchResult


def run_study(
    study: Study,
    out: Path,
    watch: Watcher,
    overrides: ExecutionOptions = ExecutionOptions(),
    rebuild: bool = False,
    hosts: Sequence[str] = (),
) -> Comparison:
    """Build, evaluate and compare a study. What `overrides` sets replaces the study's settings.

    With `hosts`, latency and memory are measured on those devices.
    """
    if hosts and study.latency_from:
        raise UserError("--on measures on the device itself, so leave out --latency-from.")
    own = study.settings.model_dump(include=set(Parallelism.model_fields))
    if overrides.scheduler:
        del own["workers"]
    execution = ExecutionOptions(**own | overrides.model_dump(exclude_unset=True))
    with claimed(out, study):
        devices = ready_devices(hosts)
        comparison, recipe = _run_seed(
            study, Tracker(out, watch), execution, rebuild, devices, True
        )
        others = [
            _run_seed(other, Tracker(out / f"seed-{other.seed}", watch), execution, rebuild)[0]
            for other in study.other_seeds
        ]
        if others:
            add_spread(comparison, others)
        publish(comparison, out, out / "gguf", recipe)
        ship(devices, comparison, out / "gguf", out)
        return comparison


def pack_study(
    study: Study, out: Path, pack: Path, watch: Watcher, rebuild: bool = False
) -> dict[str, Any]:
    """Build a study in `out`, and write the steps that remain as a pack."""
    if study.other_seeds:
        raise UserError("A pack holds the models of one seed. Give the study one.")
    if study.latency_from:  # The search needs the device's runs of this pack first.
        study = replace(study, budgets=Budgets(), latency_from=None)
    with claimed(out, study), reserved(pack):
        evaluation, _ = _build(study, tracker := Tracker(out, watch), None, rebuild)
        return write_pack(evaluation, tracker.evaluations, tracker.failed_rows, pack)


def run_pack(
    pack: Path,
    out: Path,
    watch: Watcher,
    overrides: EvalProtocol,
    execution: ExecutionOptions,
    budgets: Budgets,
    rebuild: bool = False,
    hosts: Sequence[str] = (),
) -> Comparison:
    evaluation, steps, unbuilt = read_pack(pack)
    ggml()  # A broken install is no variant's fault.
    own, fixed = evaluation.protocol, {"split", "exclude_seen", "candidates"}
    protocol = own.replace(**overrides.model_dump(exclude_unset=True))
    if any(step.reads_lists for step in steps) and (
        protocol.model_dump(include=fixed) != own.model_dump(include=fixed)
        or protocol.list_length > own.list_length
    ):
        raise UserError(f"{pack} holds SASRec's lists, which were made for its own protocol.")
    with claimed(out, None):
        devices = ready_devices(hosts)
        (tracker := Tracker(out, watch)).follow(steps)
        evaluation = replace(evaluation, protocol=protocol, fewest_requests=requests_for(budgets))
        runs, measured = _evaluate(evaluation, tracker, execution, rebuild, devices)
        failed = unbuilt | tracker.failed_rows
        comparison = compare(runs, budgets, failed, dataset=evaluation.dataset, devices=measured)
        publish(comparison, out, pack)
        ship(devices, comparison, pack, out)
        return comparison


def _evaluate(
    evaluation: Evaluation,
    tracker: Tracker,
    execution: ExecutionOptions,
    rebuild: bool,
    devices: Sequence[Device],
) -> tuple[list[Path], list[DeviceRuns]]:
    """Evaluate the rows here, and time them on the devices or, without any, here too."""
    here = replace(evaluation, rounds=0, fewest_requests=0) if devices else evaluation
    runs = evaluate_rows(here, tracker, execution, rebuild)
    return runs, measure_rows(devices, evaluation, tracker, rebuild)


def _run_seed(
    study: Study,
    tracker: Tracker,
    execution: ExecutionOptions,
    rebuild: bool,
    devices: Sequence[Device] = (),
    is_first: bool = False,
) -> tuple[Comparison, str | None]:
    """Return the comparison and, after a search, the recipe of the file to ship."""
    evaluation, searched = _build(study, tracker, execution.threads, rebuild, devices)
    runs, measured = _evaluate(evaluation, tracker, execution, rebuild, devices)
    if searched:
        measured = [each._replace(preferred=searched.proposed(each.host)) for each in measured]
    comparison = compare(
        runs,
        searched.budgets if searched else study.budgets,
        tracker.failed_rows,
        dataset=evaluation.dataset if is_first else None,
        preferred=searched.proposed() if searched else (),
        devices=measured,
    )
    if study.checkpoint and not study.quantizes_only:
        comparison = comparison.with_training_arguments(_training_arguments(study, tracker.out))
    if is_first and study.settings.model.all_data:
        variants = searched.variants if searched else study.variants
        chosen = _variants_to_refit(comparison, variants)
        files = _refit(study, evaluation.dataset, chosen, tracker.out, rebuild) if chosen else {}
        comparison = comparison.with_refitted(files)
    return _with_search(comparison, searched, tracker.out) if searched else (comparison, None)


def _build(
    study: Study,
    tracker: Tracker,
    threads: int | None,
    rebuild: bool,
    devices: Sequence[Device] = (),
) -> tuple[Evaluation, "SearchResult | None"]:
    """Execute the plan up to its `Evaluate` steps, and leave `tracker` following the final plan."""
    require_build_extra("Building a study's models")
    ggml()  # A broken install should show before the training, not after.
    from edge_rec.checkpoint.checkpoint import spec_for
    from edge_rec.study.build import Builder, build_dataset
    from edge_rec.study.choose.search import BudgetSearch
    from edge_rec.study.given_model import with_protocol_prompt, with_quantizations_alone
    from edge_rec.study.plan import plan
    from edge_rec.study.sizing import scaled_to_model
    from edge_rec.study.step_cache import StepCache

    if study.searches and study.protocol.writes_lists:
        raise UserError(
            "The search under budgets needs --search beam or exact. To judge lists in text by "
            "budgets, run without them, and pass them to `compare`."
        )
    study = with_quantizations_alone(study) if study.quantizes_only else study
    cache, searched = StepCache(tracker.out, rebuild), None
    tracker.follow(plan(study))
    study = with_protocol_prompt(study, dataset := build_dataset(study, tracker, cache))
    builder = Builder(study, dataset, tracker, cache)
    if (study.scales_to_model or study.searches) and builder.dense.metadata.ranks:
        raise UserError(
            f"{builder.dense.name} is factored, so it cannot be compressed again. Name the "
            "model that it was made from, or `convert` and `eval` it."
        )
    if study.protocol.writes_lists and not study.quantizes_only:
        dense, held = builder.dense, study.protocol.search == "held-list"
        spec = spec_for(dense, builder.dataset, builder.prompt)
        check_writes_lists(dense.name, spec, dense.provenance, held=held)
    study = study.with_baselines_for(builder.dataset)
    if study.scales_to_model:
        study = scaled_to_model(study, builder.dense, builder.dataset)
    with builder.sharing_work():
        if study.searches:
            searched = BudgetSearch(study, builder, tracker.out, threads, rebuild, devices).run()
        tracker.follow(steps := plan(study, searched.variants if searched else ()))
        for step in steps:
            if not isinstance(step, Evaluate):
                tracker.attempt(step, builder.execute)
    timing = study.settings.rounds, requests_for(study.budgets)
    return Evaluation(tracker.out, builder.dataset, study.protocol, *timing), searched


def _training_arguments(study: Study, out: Path) -> list[str]:
    """Return the arguments of `train` that tune the study's given model on its data."""
    settings, model = study.settings, str(study.checkpoint)
    data = [str(out / "data" / stem_of(log)) for log in settings.logs[:1]] or [str(study.data)]
    arguments = ["--data", *data, "--base", str(out / DENSE) if is_gguf(Path(model)) else model]
    arguments += ["--for-lists"] * (study.protocol.search == "list")
    index = {"index": study.folder / settings.index} if settings.index else {}
    for name, value in (index | settings.prompt.given).items():
        if value is not False:
            arguments += [flag_name(name)] + [str(value).replace("\n", "\\n")] * (value is not True)
    return arguments


def _variants_to_refit(comparison: Comparison, variants: list[Variant]) -> list[Variant]:
    """Return the variant to ship or, without budgets, every variant that has a row."""
    rows = {name_in_study(choice["run"]) for choice in comparison.verdict["ship"]}
    if comparison.verdict["fits"] is None:
        rows = {name_in_study(entry.name) for entry in comparison.entries}
    return [variant for variant in variants if rows & {variant.name, f"{variant.name}-llama"}]


def _refit(
    study: Study, dataset: Dataset, variants: list[Variant], out: Path, rebuild: bool
) -> dict[str, Path]:
    """Train on the held-out items too, and build the variants again from that model."""
    from edge_rec.study.build import Builder
    from edge_rec.study.step_cache import StepCache

    training = study.training.replace(all_data=True, epochs_from=str(out / DENSE), teacher=None)
    (folder := out / "all-data").mkdir(exist_ok=True)
    cache = StepCache(folder, rebuild)
    builder = Builder(replace(study, training=training), dataset, Tracker(folder), cache)
    return {variant.name: builder.file_of(variant) for variant in variants}


def _with_search(
    comparison: Comparison, searched: "SearchResult", out: Path
) -> tuple[Comparison, str | None]:
    shipped = [name_in_study(choice["run"]) for choice in comparison.verdict["ship"][:1]]
    recipe = next((as_toml(v) for v in searched.variants if v.name in shipped), None)
    record = searched.record.copy()
    record["recipe"] = recipe and str(out / RECIPE)
    return replace(comparison, search=record, notes=comparison.notes + search_notes(record)), recipe
