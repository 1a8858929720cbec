"""A study's workstation half: from its dataset to a GGUF file for each variant."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.compress.compress import compress
from edge_rec.convert.convert import convert
from edge_rec.core.reading import digest, user_path
from edge_rec.data.dataset import Dataset
from edge_rec.study.ledger import Ledger
from edge_rec.study.plan import Study
from edge_rec.train.recipe import Recipe, Tuning
from edge_rec.train.train import Sitting, fine_tune, train


def build_variants(study: Study, dataset: Dataset, ledger: Ledger) -> dict[str, tuple[Path, str]]:
    """Each variant's file and its hash, by name."""
    request = study.request
    items = digest([dataset.titles, dataset.descriptions, dataset.codes])
    data = [dataset.sequences_digest, items, asdict(request)]
    source, dense_hash = _dense_checkpoint(study, dataset, ledger, data)
    dense = open_checkpoint(source)
    dense_hash = dense_hash or dense.digest
    checkpoints = {"dense": (dense, dense_hash)}
    for variant in study.variants:
        name, options = variant.checkpoint_name, variant.compression
        if options and name not in checkpoints:
            path, made = ledger.make(
                f"checkpoints/{name}",
                [data, dense_hash, asdict(options)],
                partial(compress, dense, dataset, request=request, options=options),
            )
            checkpoints[name] = open_checkpoint(str(path)), made
    files = {}
    for variant in study.variants:
        checkpoint, made = checkpoints[variant.checkpoint_name]
        files[variant.name] = ledger.make(
            f"gguf/{variant.name}.gguf",
            [data, made, variant.quant],
            partial(convert, checkpoint, dataset, request=request, quant=variant.quant),
        )
    return files


def _dense_checkpoint(
    study: Study, dataset: Dataset, ledger: Ledger, data: object
) -> tuple[str, str | None]:
    """The checkpoint that the variants start from, and its hash if the study trained it."""
    model, recipe, request = study.settings.model, study.recipe, study.request
    if model.checkpoint:
        return _source(study, model.checkpoint), None
    sitting = Sitting(model.minutes, study.settings.seed, model.device)
    inputs = [data, recipe and recipe.model_dump(), sitting.minutes, sitting.seed]
    if model.base:
        base = open_checkpoint(_source(study, model.base))
        inputs.append(base.digest)
        tuning = recipe if isinstance(recipe, Tuning) else Tuning()
        step = partial(fine_tune, base, dataset, request=request, tuning=tuning, sitting=sitting)
    else:
        shape = recipe if isinstance(recipe, Recipe) else None
        step = partial(train, dataset, request=request, recipe=shape, sitting=sitting)
    path, made = ledger.make("checkpoints/dense", inputs, step)
    return str(path), made


def _source(study: Study, named: str) -> str:
    """A folder relative to the study's file, or else a name on Hugging Face."""
    local = study.folder / user_path(named)
    return str(local) if local.exists() else named
