"""`compress`: a dense checkpoint in, a smaller one out."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from edge_rec.checkpoint.checkpoint import Checkpoint, prompter_for, spec_for
from edge_rec.checkpoint.device import computing
from edge_rec.checkpoint.estimate import announce
from edge_rec.checkpoint.fitting import fitting_operations, scoring_fit
from edge_rec.checkpoint.metadata import (
    CheckpointMetadata,
    check_no_dense_model,
    keep_supplied_codes,
    new_checkpoint,
    trained_codes,
)
from edge_rec.checkpoint.resume import Resume
from edge_rec.checkpoint.tensor_cache import TensorCache
from edge_rec.checkpoint.weights import Weights, weight_files
from edge_rec.compression.blockwise import Reduction
from edge_rec.compression.calibration import calibration_samples, labelled_for
from edge_rec.compression.estimate import compression_estimate
from edge_rec.compression.options import CompressOptions
from edge_rec.compression.plan import CompressionJob, CompressionPlan, linear_shapes
from edge_rec.compression.ranks import parameters
from edge_rec.core.cache_key import cache_key
from edge_rec.core.errors import UserError
from edge_rec.core.provenance import CompressionRecord, Provenance, having_learned_from
from edge_rec.core.time_budget import TimeBudget
from edge_rec.data.dataset import Dataset
from edge_rec.distill.answers import Answers
from edge_rec.distill.examples import Example
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.teachers.uncompressed import check_teacher
from edge_rec.evaluation.leakage import having_read
from edge_rec.prompts.items import fingerprint
from edge_rec.prompts.options import PromptOptions
from edge_rec.prompts.prompter import Prompter
from edge_rec.runtime.options import Answering, for_new_model
from edge_rec.scoring.fit import ScoringFit

log = logging.getLogger(__name__)

_TOKENS_A_SAMPLE = 96
"""Refinement overfits few tokens. So it takes more samples, up to this many tokens for each."""


def compress_key(
    checkpoint: Checkpoint,
    dataset: Dataset,
    prompt: PromptOptions,
    options: CompressOptions,
    teacher: Checkpoint | None = None,
) -> str:
    spec = spec_for(checkpoint, dataset, prompt)
    resolved = options.model_dump() | {"minutes": options.training_minutes}
    sequences = options.calibrates and dataset.sequences_digest
    imitated = options.distills and (teacher or checkpoint).digest
    inputs = [checkpoint.digest, fingerprint(dataset, spec), sequences, imitated]
    return cache_key("compress", [resolved, spec.as_stored()], inputs)


@computing()
def compress(
    checkpoint: Checkpoint,
    dataset: Dataset,
    out: Path,
    *,
    prompt: PromptOptions,
    options: CompressOptions,
    teacher: Checkpoint | None = None,
    started: float | None = None,
    tensor_cache: TensorCache = TensorCache(),
) -> dict[str, Any]:
    """Write a compressed checkpoint. Minutes count from `started`, a `time.monotonic()`."""
    budget, teacher = TimeBudget.of(options.training_minutes, started), teacher or checkpoint
    _check(checkpoint, out, options)
    check_teacher(teacher, checkpoint)
    prompter, shapes = prompter_for(checkpoint, dataset, prompt), linear_shapes(checkpoint)
    titles = prompter.spec.item_format == "title"
    answering = for_new_model({}, options.scoring, checkpoint.metadata.answering, titles=titles)
    if samples := samples_for(options, prompter, dataset, answering):
        _warn_if_few(samples, max(n for _, n in shapes.values()))
    fitting = fitting_operations(checkpoint, prompter, dataset)
    estimate = compression_estimate(checkpoint, samples, options).after(fitting)
    announce(estimate, checkpoint.device, out)
    fit = scoring_fit(checkpoint, prompter, dataset)
    scored = ScoringFit() if answering.search == "list" else fit.under(answering.scoring)
    answers = Answers(prompter, scored)  # A list in free text comes from the bare logits.
    samples = labelled_for(answers, samples)
    minutes = options.training_minutes
    # A resumed run may be given more time, or less.
    timeless = options.replace(minutes=1 if options.distills else None)
    resume = Resume(out, compress_key(checkpoint, dataset, prompt, timeless, teacher))
    if minutes:  # Shared work would give the later variants of a sweep more time to train.
        tensor_cache = TensorCache()

    with new_checkpoint(out) as folder:
        reducing = budget.less_saving(checkpoint.parameters)
        job = CompressionJob(checkpoint, options, samples, answers, tensor_cache, resume, reducing)
        with torch.no_grad():
            reduction = Reduction(job)
            (closed_form := folder.parent / "closed-form").mkdir()
            deliver = shutil.copyfile if options.distills else shutil.move
            reduction.write(closed_form, prompter, deliver)
        plan, record = reduction.plan, _record(job, reduction.plan)
        provenance: Provenance = {**checkpoint.provenance, "compression": record}
        if samples:
            provenance = having_read(provenance, dataset)
        if options.distills:
            provenance = having_learned_from(provenance, teacher.provenance)
        catalog, own_codes = fingerprint(dataset, prompter.spec), checkpoint.metadata.codes
        metadata = CheckpointMetadata(
            prompter.spec, catalog, plan.ranks, provenance, own_codes, fit, answering.settings
        )
        checkpoint.tokenizer.inner.save_pretrained(folder)

        weights = Weights(weight_files(closed_form))
        student = replace(checkpoint, config=plan.config, weights=weights, metadata=metadata)
        budget = budget.less_saving(student.parameters)
        training = TrainingJob(
            prompter, dataset, options.seed, budget, resume.part("training"), fit=answers.scorer.fit
        )
        if options.distills and (budget.seconds_left > 0 or training.resume.saved):
            [train] = options.traits.functions("train")
            record["training"] = train(student, teacher, training, folder)
            provenance.setdefault("sequences", dataset.sequences_digest)
        else:
            for file in closed_form.iterdir():
                file.rename(folder / file.name)
        if options.distills and not ("training" in record and record["training"]["epochs"]):
            log.warning("%s is the closed form alone: training had too few --minutes.", out)
        if codes := trained_codes(checkpoint.folder):
            keep_supplied_codes(codes, folder)
        metadata.write(folder)
    resume.clear()
    return {"checkpoint": str(out), "dataset": dataset.label, **record}


def samples_for(
    options: CompressOptions, prompter: Prompter, dataset: Dataset, answering: Answering
) -> list[Example]:
    """Return the samples of a model that answers in that way."""
    if not options.calibrates:
        return []
    count, length = options.calibration, answering.k if answering.search == "list" else 0
    least = _TOKENS_A_SAMPLE * count * options.traits.refines
    return calibration_samples(prompter, dataset, count, options.seed, least, list_length=length)


def _record(job: CompressionJob, plan: CompressionPlan) -> CompressionRecord:
    earlier = job.checkpoint.provenance.get("compression")
    given = parameters(linear_shapes(job.checkpoint), {})
    before = earlier["dense_layer_parameters"] if earlier else given
    resolved = job.options.model_dump() | {"minutes": job.options.training_minutes}
    resolved["scoring"] = "catalogue" if job.answers.forks else "plain"
    record: CompressionRecord = {
        **cast(CompressionRecord, resolved),
        "calibration": len(job.samples),
        "calibration_tokens": sum(len(sample.tokens) for sample in job.samples),
        "kept": plan.layer_parameters / before,
        "layer_parameters": plan.layer_parameters,
        "dense_layer_parameters": before,
    }
    if plan.blocks:
        record["blocks"] = [*plan.blocks]
    return {**record, "first": dict(earlier)} if earlier else record


def _check(checkpoint: Checkpoint, out: Path, options: CompressOptions) -> None:
    if checkpoint.metadata.ranks:
        raise UserError(
            f"{checkpoint.name} is already compressed into factors, which come last. Start from a "
            "dense checkpoint: the whole one, or one that shallow or narrow made."
        )
    if out.resolve() == checkpoint.folder.resolve():
        raise UserError(f"--out is the checkpoint itself, which would be lost: {out}.")
    check_no_dense_model(out)
    if options.minutes and not options.training_minutes:
        log.warning("--minutes has no effect on %s, which trains nothing.", options.method)


def _warn_if_few(samples: list[Example], widest: int) -> None:
    if (tokens := sum(len(sample.tokens) for sample in samples)) < widest or len(samples) < 8:
        log.warning(
            "%d calibration sample(s) with %d tokens are too few for layers of %d inputs: the "
            "factors will fit these samples and little else. Raise --calibration.",
            *(len(samples), tokens, widest),
        )
