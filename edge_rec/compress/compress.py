"""`compress`: a dense checkpoint in, a smaller one out."""

import logging
import shutil
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from edge_rec.checkpoint.checkpoint import Checkpoint, prompter_for, spec_for
from edge_rec.checkpoint.metadata import FILE, CheckpointMetadata, new_checkpoint
from edge_rec.checkpoint.resume import PARAMETERS_SAVED_A_SECOND, Resume
from edge_rec.checkpoint.tensor_cache import TensorCache
from edge_rec.checkpoint.weights import Weights, weight_files
from edge_rec.compress.blockwise import BlockwiseCompression
from edge_rec.compress.calibration import calibration_samples
from edge_rec.compress.distill import distill
from edge_rec.compress.options import CompressOptions
from edge_rec.compress.plan import (
    CompressionJob,
    linear_shapes,
)
from edge_rec.compress.ranks import parameters
from edge_rec.core.cache_key import cache_key
from edge_rec.core.errors import UserError
from edge_rec.core.machine import default_threads
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.items import fingerprint
from edge_rec.prompts.options import PromptOptions
from edge_rec.train.examples import Example
from edge_rec.train.job import TrainingJob

log = logging.getLogger(__name__)

_SECONDS_TO_END = 3.0


def compress_key(
    checkpoint: Checkpoint, dataset: Dataset, prompt: PromptOptions, options: CompressOptions
) -> str:
    spec = spec_for(checkpoint, dataset, prompt)
    resolved = options.model_dump() | {"minutes": options.training_minutes}
    sequences = options.calibrates and dataset.sequences_digest
    return cache_key(
        __name__,
        [resolved, asdict(spec)],
        [checkpoint.digest, fingerprint(dataset, spec), sequences],
    )


def compress(
    checkpoint: Checkpoint,
    dataset: Dataset,
    out: Path,
    *,
    prompt: PromptOptions,
    options: CompressOptions,
    started: float | None = None,
    tensor_cache: TensorCache = TensorCache(),
) -> dict[str, Any]:
    """The minutes count from `started`, a `time.monotonic()`."""
    started = started or time.monotonic()
    _check(checkpoint, out, options)
    torch.set_num_threads(default_threads())
    prompter, shapes = prompter_for(checkpoint, dataset, prompt), linear_shapes(checkpoint)
    samples = []
    if options.calibrates:
        samples = calibration_samples(prompter, dataset, options.calibration, options.seed)
        _warn_if_few(samples, max(n for _, n in shapes.values()))
    minutes, tokens = options.training_minutes, [sample.tokens for sample in samples]
    # A resumed run may be given more time, or less.
    timeless = options.replace(minutes=minutes and 1)
    resume = Resume(out, compress_key(checkpoint, dataset, prompt, timeless))
    if minutes:  # Shared work would give the later variants of a sweep more time to train.
        tensor_cache = TensorCache()

    with new_checkpoint(out) as folder:
        with torch.no_grad():
            closed = BlockwiseCompression(
                CompressionJob(checkpoint, options, samples, tensor_cache), resume
            )
        plan, before = closed.plan, parameters(shapes, {})
        compression: dict[str, Any] = options.model_dump() | {
            "minutes": minutes,
            "calibration": len(samples),
            "calibration_tokens": sum(map(len, tokens)),
            "kept": plan.layer_parameters / before,
            "layer_parameters": plan.layer_parameters,
            "dense_layer_parameters": before,
        }
        provenance = checkpoint.provenance | {"compression": compression}
        catalog = fingerprint(dataset, prompter.spec)
        metadata = CheckpointMetadata(
            prompter.spec, catalog, plan.ranks, provenance, checkpoint.metadata.codes
        )
        checkpoint.tokenizer.inner.save_pretrained(folder)
        (start := folder.parent / "start").mkdir()
        with torch.no_grad():
            closed.write(start, prompter, shutil.copyfile if minutes else shutil.move)
        saving = _SECONDS_TO_END + before / PARAMETERS_SAVED_A_SECOND
        state = resume.part("training")
        deadline = started + 60 * (minutes or 0) - saving
        if minutes and (deadline > time.monotonic() or state.saved):
            weights = Weights(weight_files(start))
            student = replace(checkpoint, config=plan.config, weights=weights, metadata=metadata)
            job = TrainingJob(prompter, dataset, options.seed, deadline, state)
            compression["training"] = distill(student, checkpoint, job, folder)
            provenance.setdefault("sequences", dataset.sequences_digest)
        else:
            for file in start.iterdir():
                file.rename(folder / file.name)
        if minutes and not compression.get("training", {}).get("epochs"):
            log.warning("%s is the closed form alone: training had too few --minutes.", out)
        metadata.write(folder)
    resume.clear()
    return {"checkpoint": str(out), "dataset": dataset.label, **compression}


def _check(checkpoint: Checkpoint, out: Path, options: CompressOptions) -> None:
    if checkpoint.metadata.ranks or "compression" in checkpoint.provenance:
        raise UserError(
            f"{checkpoint.name} is already compressed. Start from the dense checkpoint."
        )
    ours = (out / FILE).exists() and "compression" in CheckpointMetadata.read(out).provenance
    if any(out.glob("model*.safetensors")) and not ours:
        raise UserError(f"{out} holds a dense model, which would be lost. Name another folder.")
    if options.minutes and not options.training_minutes:
        log.warning("--minutes has no effect on %s, which trains nothing.", options.method)


def _warn_if_few(samples: list[Example], widest: int) -> None:
    if (tokens := sum(len(sample.tokens) for sample in samples)) < widest or len(samples) < 8:
        log.warning(
            "%d calibration sample(s) with %d tokens are too few for layers of %d inputs: the "
            "factors will fit these samples and little else. Raise --calibration.",
            *(len(samples), tokens, widest),
        )
