"""`run`: do what a study has not done yet, and compare its rows."""

from functools import partial
from pathlib import Path
from typing import Any

from edge_rec.core import machine
from edge_rec.core.errors import require_build_extra
from edge_rec.core.writing import new_file, write_json
from edge_rec.data.sources import load_dataset
from edge_rec.evaluate.evaluate import evaluate
from edge_rec.report.compare import compare
from edge_rec.runtime.native import ggml
from edge_rec.runtime.options import EngineName
from edge_rec.study.ledger import Ledger
from edge_rec.study.plan import read_study


def run_study(path: Path, out: Path) -> dict[str, Any]:
    """Returns the comparison. Its first row, the reference, is the recipe's first variant."""
    study = read_study(path)
    settings = study.settings
    dataset = load_dataset(settings.data, settings.index, study.folder)
    require_build_extra("Building a study's models")
    ggml()  # A broken install should show before the training, not after.
    from edge_rec.study.build import build_variants

    ledger = Ledger(out)
    files = build_variants(study, dataset, ledger)
    threads = settings.threads or machine.default_threads()
    setting = [
        dataset.sequences_digest,
        settings.protocol.model_dump(),
        machine.describe(),
        threads,
    ]

    def row(name: str, model: object, identity: object, engine: EngineName | None) -> Path:
        options = {"protocol": settings.protocol, "request": study.request, "threads": threads}
        step = partial(evaluate, str(model), dataset, engine=engine, **options)
        return ledger.make(f"runs/{name}", [setting, identity, engine], step)[0]

    # One engine for all variants, so that compression is not credited with an engine's speed.
    rows = [row(name, *file, "ggml") for name, file in files.items()]
    rows += [row(f"{name}-llama", *files[name], "llama") for name in study.on_llama]
    rows += [row(name, name, dataset.items, None) for name in settings.baselines]
    comparison = compare(rows)
    with new_file(out / "comparison.json") as draft:
        write_json(draft, comparison)
    return comparison
