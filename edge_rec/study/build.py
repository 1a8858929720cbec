"""A study's workstation half: from its dataset to a GGUF file for each variant."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.checkpoint.tensor_cache import TensorCache
from edge_rec.compress.compress import compress
from edge_rec.convert.convert import convert
from edge_rec.core.reading import digest, user_path
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import held_out
from edge_rec.evaluate.metrics import K
from edge_rec.study.eval_plan import SASREC_LISTS
from edge_rec.study.failures import Failures
from edge_rec.study.step_cache import StepCache
from edge_rec.study.study_file import Study
from edge_rec.study.variants import Variant
from edge_rec.train.recipe import FineTuneRecipe, Recipe
from edge_rec.train.sasrec import LISTS, write_sasrec_lists
from edge_rec.train.train import TrainOptions, fine_tune, train


def build_variants(
    study: Study, dataset: Dataset, cache: StepCache, failures: Failures
) -> dict[str, Path]:
    """The file of each variant that could be built, by name."""
    prompt = study.prompt
    items = digest([dataset.titles, dataset.descriptions, dataset.codes])
    data = [dataset.sequences_digest, items, asdict(prompt)]
    source, dense_hash = _dense_checkpoint(study, dataset, cache, data)
    dense = open_checkpoint(source)
    checkpoints = {"dense": (dense, dense_hash or dense.digest)}

    def checkpoint_of(variant: Variant) -> tuple[Checkpoint, str]:
        name, options = variant.checkpoint_name, variant.compression
        if options and name not in checkpoints:
            path, made = cache.make(
                f"checkpoints/{name}",
                [data, checkpoints["dense"][1], asdict(options)],
                partial(
                    compress,
                    dense,
                    dataset,
                    prompt=prompt,
                    options=options,
                    tensor_cache=tensor_cache,
                ),
            )
            checkpoints[name] = open_checkpoint(str(path)), made
        return checkpoints[name]

    files = {}
    with _shared_work(study, cache.folder / ".shared") as tensor_cache:
        for variant in study.variants:
            with failures.of(variant.name):
                (checkpoint, made), options = checkpoint_of(variant), variant.conversion
                files[variant.name], _ = cache.make(
                    f"gguf/{variant.name}.gguf",
                    [data, made, asdict(options)],
                    partial(
                        convert,
                        checkpoint,
                        dataset,
                        prompt=prompt,
                        options=options,
                        tensor_cache=tensor_cache,
                    ),
                )
    return files


def build_sasrec(study: Study, dataset: Dataset, cache: StepCache) -> Path:
    """The file of its lists."""
    protocol, settings = study.settings.protocol, study.settings
    step = partial(
        write_sasrec_lists,
        dataset,
        held_out(dataset, protocol.split),
        history=settings.prompt.history,
        k=K,
        seed=settings.seed,
    )
    inputs = [dataset.sequences_digest, dataset.items, protocol.split, step.keywords]
    return cache.make(SASREC_LISTS, inputs, step)[0] / LISTS[protocol.exclude_seen]


@contextmanager
def _shared_work(study: Study, folder: Path) -> Iterator[TensorCache]:
    """It outlives a build that is stopped, and not one that ends."""
    compressions = {variant.compression for variant in study.variants} - {None}
    calibrated = sum(variant.conversion.rounding != "nearest" for variant in study.variants)
    if len(compressions) + calibrated > 1:
        folder.mkdir(exist_ok=True)
    yield TensorCache(folder if folder.is_dir() else None)
    shutil.rmtree(folder, ignore_errors=True)


def _dense_checkpoint(
    study: Study, dataset: Dataset, cache: StepCache, data: object
) -> tuple[str, str | None]:
    """The checkpoint that the variants start from, and its hash if the study trained it."""
    model, recipe, prompt = study.settings.model, study.recipe, study.prompt
    if model.checkpoint:
        return _source(study, model.checkpoint), None
    options = TrainOptions(model.minutes, study.settings.seed, model.device)
    inputs = [data, recipe and recipe.model_dump(), options.minutes, options.seed]
    if model.base:
        base = open_checkpoint(_source(study, model.base))
        inputs.append(base.digest)
        tuning = recipe if isinstance(recipe, FineTuneRecipe) else FineTuneRecipe()
        step = partial(fine_tune, base, dataset, prompt=prompt, tuning=tuning, options=options)
    else:
        shape = recipe if isinstance(recipe, Recipe) else None
        step = partial(train, dataset, prompt=prompt, recipe=shape, options=options)
    path, made = cache.make("checkpoints/dense", inputs, step)
    return str(path), made


def _source(study: Study, named: str) -> str:
    """A folder relative to the study's file, or else a name on Hugging Face."""
    local = study.folder / user_path(named)
    return str(local) if local.exists() else named
