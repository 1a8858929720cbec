"""A study's workstation half: from its dataset to a GGUF file for each variant."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from edge_rec.checkpoint.checkpoint import open_checkpoint
from edge_rec.compress.compress import compress
from edge_rec.convert.convert import convert
from edge_rec.core.reading import digest
from edge_rec.data.dataset import Dataset
from edge_rec.study.ledger import Ledger
from edge_rec.study.plan import Study
from edge_rec.train.train import train


def build_variants(study: Study, dataset: Dataset, ledger: Ledger) -> dict[str, tuple[Path, str]]:
    """Each variant's file and its hash, by name."""
    request = study.request
    data = [dataset.sequences_digest, digest([dataset.titles, dataset.codes]), asdict(request)]
    source, dense_hash = _dense_checkpoint(study, dataset, ledger, data)
    dense = open_checkpoint(source)
    dense_hash = dense_hash or dense.digest
    checkpoints = {"dense": (dense, dense_hash)}
    files = {}
    for variant in study.variants:
        name, options = variant.checkpoint_name, variant.compression
        if options and name not in checkpoints:
            path, made = ledger.make(
                f"checkpoints/{name}",
                [data, dense_hash, asdict(options)],
                partial(compress, dense, dataset, request=request, options=options),
            )
            checkpoints[name] = open_checkpoint(str(path)), made
        checkpoint, made = checkpoints[name]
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
    model, seed = study.settings.model, study.settings.seed
    if model.checkpoint:
        local = study.folder / Path(model.checkpoint).expanduser()
        return str(local) if local.exists() else model.checkpoint, None
    recipe, minutes = study.recipe, model.minutes
    path, made = ledger.make(
        "checkpoints/dense",
        [data, recipe and recipe.model_dump(), minutes, seed],
        partial(train, dataset, request=study.request, recipe=recipe, minutes=minutes, seed=seed),
    )
    return str(path), made
