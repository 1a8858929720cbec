"""A study's workstation half: from its dataset to a GGUF file for each variant."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.checkpoint.tensor_cache import TensorCache
from edge_rec.compress.compress import compress
from edge_rec.convert.convert import convert
from edge_rec.core.reading import digest
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import held_out
from edge_rec.evaluate.metrics import K
from edge_rec.study.eval_plan import SASREC_LISTS
from edge_rec.study.failures import Failures
from edge_rec.study.step_cache import StepCache
from edge_rec.study.study_file import Study, checkpoint_source
from edge_rec.study.variants import Variant
from edge_rec.train.plan import plan_training
from edge_rec.train.sasrec import LISTS, write_sasrec_lists
from edge_rec.train.train import train


def build_variants(
    study: Study, dataset: Dataset, cache: StepCache, failures: Failures
) -> dict[str, Path]:
    """The file of each variant that could be built, by name."""
    prompt = study.settings.prompt
    items = digest([dataset.titles, dataset.descriptions, dataset.codes])
    data = [dataset.sequences_digest, items, prompt.model_dump()]
    source, dense_hash = _dense_checkpoint(study, dataset, cache, data)
    dense = open_checkpoint(source)
    checkpoints = {"dense": (dense, dense_hash or dense.digest)}

    def checkpoint_of(variant: Variant) -> tuple[Checkpoint, str]:
        name, options = variant.checkpoint_name, variant.compression
        if options and name not in checkpoints:
            path, made = cache.make(
                f"checkpoints/{name}",
                [data, checkpoints["dense"][1], options.model_dump()],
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
                    [data, made, options.model_dump()],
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
        history=settings.prompt.given.get("history"),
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

    if named := study.settings.model.checkpoint:
        return checkpoint_source(study.folder, named), None
    plan = plan_training(dataset, study.settings.prompt, study.training, study.recipe)
    inputs = [
        data,
        study.recipe and study.recipe.model_dump(),
        plan.options.minutes,
        plan.options.seed,
    ]
    path, made = cache.make(
        "checkpoints/dense",
        inputs + ([plan.base.digest] if plan.base else []),
        partial(train, plan),
    )
    return str(path), made
