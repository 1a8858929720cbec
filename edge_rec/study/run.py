"""`run`: do what a study has not done yet, and compare its rows."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from edge_rec.core import machine
from edge_rec.core.errors import require_build_extra
from edge_rec.core.reading import file_digest, read_json_object
from edge_rec.core.writing import new_file, write_json
from edge_rec.data.dataset import Dataset
from edge_rec.data.raw.prepare import account_of, prepare
from edge_rec.data.sources import load_dataset
from edge_rec.evaluate.evaluate import evaluate
from edge_rec.evaluate.runs import SUMMARY
from edge_rec.report.budgets import Budgets
from edge_rec.report.compare import Comparison, compare
from edge_rec.report.exports import export
from edge_rec.runtime.native import ggml
from edge_rec.runtime.options import EngineName
from edge_rec.study.ledger import Ledger
from edge_rec.study.plan import Study

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Standing:
    """How far a study has come."""

    steps: dict[str, tuple[int, int]]
    """For each kind of step, how many are done and how many there are."""
    rows: dict[str, dict[str, Any] | None]
    """Each row's summary, once it has one."""


def run_study(study: Study, out: Path, watch: Callable[[Standing], None]) -> Comparison:
    """The comparison's first row, the reference, is the recipe's first variant."""
    settings = study.settings
    require_build_extra("Building a study's models")
    ggml()  # A broken install should show before the training, not after.
    from edge_rec.study.build import build_variants

    ledger = Ledger(out, lambda done: watch(_standing(study, out, done)))
    dataset = _dataset(study, ledger).with_texts(needed=False)
    files = build_variants(study, dataset, ledger)
    threads = settings.threads or machine.default_threads()
    setting = [
        dataset.sequences_digest,
        settings.protocol.model_dump(),
        machine.describe(),
        threads,
    ]

    def row(name: str, model: object, identity: object, engine: EngineName | None) -> Path:
        step = partial(
            evaluate,
            str(model),
            dataset,
            protocol=settings.protocol,
            request=study.request,
            engine=engine,
            threads=threads,
        )
        return ledger.make(f"runs/{name}", [setting, identity, engine], step)[0]

    # One engine for all variants, so that compression is not credited with an engine's speed.
    rows = [row(name, *file, "ggml") for name, file in files.items()]
    rows += [row(f"{name}-llama", *files[name], "llama") for name in study.on_llama]
    rows += [row(name, name, dataset.items, None) for name in settings.baselines]
    comparison = compare(rows, Budgets())
    with new_file(out / "comparison.json") as draft:
        write_json(draft, comparison.as_json())
    export(comparison, "html", out / "report.html")
    log.info("Wrote %s", out / "report.html")
    return comparison


def _dataset(study: Study, ledger: Ledger) -> Dataset:
    settings, folder = study.settings, study.folder
    if settings.log is None:
        return load_dataset(str(settings.data), settings.index, folder)
    source, items = (
        folder / settings.log,
        settings.prepare.items and folder / settings.prepare.items,
    )
    options = replace(settings.prepare, items=items)

    def step(out: Path) -> None:
        result = prepare(source, out, options)
        size = "Kept {users:,} users, {items:,} items and {interactions:,} interactions."
        if tied := result["targets_tied_in_time"]:
            size += f" {tied / result['targets']:.0%} of the test targets tie in time."
        for line in [*account_of(result), size.format(**result), f"More: edge-rec inspect {out}"]:
            log.info("%s", line)

    inputs = [
        file_digest(source),
        items and file_digest(items),
        asdict(replace(options, items=None)),
    ]
    path, _ = ledger.make(_prepared(study), inputs, step)
    return load_dataset(str(path.resolve()), settings.index, folder)


def _prepared(study: Study) -> str:
    """The prepared dataset's folder, whose last part becomes its name."""
    return f"data/{Path(str(study.settings.log).removesuffix('.gz')).stem}"


def _standing(study: Study, out: Path, done: set[str]) -> Standing:
    variants = [variant.name for variant in study.variants]
    rows = [*variants, *(f"{name}-llama" for name in study.on_llama), *study.settings.baselines]
    outputs = {
        "prepare": {_prepared(study)} if study.settings.log else set(),
        "train": set() if study.settings.model.checkpoint else {"checkpoints/dense"},
        "compress": {f"checkpoints/{v.checkpoint_name}" for v in study.variants if v.compression},
        "convert": {f"gguf/{name}.gguf" for name in variants},
        "evaluate": {f"runs/{name}" for name in rows},
    }
    return Standing(
        {step: (len(names & done), len(names)) for step, names in outputs.items() if names},
        {
            name: read_json_object(out / "runs" / name / SUMMARY)
            if f"runs/{name}" in done
            else None
            for name in rows
        },
    )
