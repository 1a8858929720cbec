"""`train`: a dataset in, an ordinary Hugging Face checkpoint out."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaForCausalLM, PreTrainedModel
from transformers.utils import logging as transformers_logging

from edge_rec.checkpoint.metadata import CheckpointMetadata, new_checkpoint
from edge_rec.checkpoint.resume import PARAMETERS_SAVED_A_SECOND, Resume
from edge_rec.checkpoint.tokenizer import CheckpointTokenizer
from edge_rec.core.cache_key import cache_key
from edge_rec.core.errors import UserError
from edge_rec.core.machine import default_threads
from edge_rec.core.provenance import (
    Epochs,
    Provenance,
    TrainingRecord,
    having_seen,
)
from edge_rec.core.reading import digest
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.encoding import build_prompter
from edge_rec.prompts.items import code_tokens, fingerprint
from edge_rec.train.job import TrainingJob
from edge_rec.train.loop import Trainer, TrainingState
from edge_rec.train.objectives import NextToken
from edge_rec.train.options import TrainOptions
from edge_rec.train.plan import TrainingPlan
from edge_rec.train.pretrained import add_lora, load_for_tuning
from edge_rec.train.recipe import Recipe, built_in
from edge_rec.train.scratch import new_config, new_tokenizer
from edge_rec.train.teacher.stages import train_in_stages

log = logging.getLogger(__name__)

_SECONDS_TO_END = 2.0


@dataclass(frozen=True)
class Student:
    model: PreTrainedModel
    tokenizer: CheckpointTokenizer
    finish: Callable[[], object] = lambda: None
    """Folds any adapters into the model."""


def train_key(plan: TrainingPlan, *, with_minutes: bool = True) -> str:
    """A run that resumes may be given more time or less, so its key leaves the minutes out."""
    dataset, spec = plan.dataset, plan.spec
    options = plan.options.model_dump(exclude={"recipe", "base", "lora", "minutes", "device"})
    options["recipe"] = plan.recipe.model_dump(exclude=set() if with_minutes else {"minutes"})
    inputs = [dataset.sequences_digest, fingerprint(dataset, spec), plan.base and plan.base.digest]
    if spec.item_format != "title":  # The ranker builds its rows from codes, in either format.
        inputs.append(digest([dict(dataset.codes), built_in("ranker-blocks").model_dump()]))
    if plan.makes_codes:
        inputs.append(digest([dict(dataset.titles), dict(dataset.descriptions)]))
    return cache_key(__name__, [options, spec.as_stored()], inputs)


def train(plan: TrainingPlan, out: Path, started: float | None = None) -> dict[str, Any]:
    """Train a small Llama from scratch, or fine-tune a pretrained model.

    The minutes count from `started`, a `time.monotonic()`.
    """
    started, spec, recipe, seed = (
        started or time.monotonic(),
        plan.spec,
        plan.recipe,
        plan.options.seed,
    )
    if plan.base and out.resolve() == plan.base.folder.resolve():
        raise UserError(f"--out is the base model itself, which would be lost: {out}.")
    _set_up_torch(plan.options)
    dataset = _with_new_codes(plan.dataset, seed) if plan.makes_codes else plan.dataset
    student = _student(plan, dataset)
    model = student.model.to(plan.options.device)
    prompter = build_prompter(
        spec, dataset, student.tokenizer, model.config.max_position_embeddings
    )
    catalog = fingerprint(dataset, spec)
    resume = Resume(out, train_key(plan, with_minutes=False))
    saving = _SECONDS_TO_END + model.num_parameters() / PARAMETERS_SAVED_A_SECOND

    with new_checkpoint(out) as folder:
        job = TrainingJob(prompter, dataset, seed, started + 60 * recipe.minutes - saving, resume)
        if isinstance(recipe, Recipe) and recipe.ranker:
            first, end = train_in_stages(model, job, recipe.ranker, recipe)
        else:
            first, end = None, Trainer(model, NextToken(model), recipe).fit(job)
        student.finish()
        training: TrainingRecord = {
            **_epochs(end),
            "ranker": _epochs(first) if first else None,
            "validation_loss": end.validation_loss,
            "parameters": model.num_parameters(),
            "seconds": round(end.seconds + (first.seconds if first else 0), 1),
            "seed": seed,
            "recipe": recipe.model_dump(),
        }
        model.save_pretrained(folder)
        student.tokenizer.inner.save_pretrained(folder)
        origin = plan.base.provenance if plan.base else Provenance(source="trained from scratch")
        provenance: Provenance = {
            "source": origin["source"],
            "sequences": dataset.sequences_digest,
            "seen_sequences": having_seen(origin, dataset.sequences_digest)["seen_sequences"],
            "training": training,
        }
        codes = dataset.codes if spec.own_codes else {}
        CheckpointMetadata(spec, catalog, {}, provenance, codes).write(folder)
    resume.clear()
    return {"checkpoint": str(out), "dataset": dataset.label, **training}


def _set_up_torch(options: TrainOptions) -> None:
    available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.mps.is_available()}
    if not available[options.device]:
        raise UserError(f"torch finds no {options.device} device here. Use --device cpu.")
    torch.manual_seed(options.seed)
    torch.set_num_threads(default_threads())
    transformers_logging.disable_progress_bar()


def _with_new_codes(dataset: Dataset, seed: int) -> Dataset:
    from edge_rec.train.codes import embedder_for, make_codes  # scikit-learn is slow to import.

    embedder = embedder_for(dataset)
    log.info("%s has no semantic codes, so they are made, from %s.", dataset.label, embedder)
    return replace(dataset, codes=make_codes(dataset, embedder, seed))


def _student(plan: TrainingPlan, dataset: Dataset) -> Student:
    recipe = plan.recipe
    if isinstance(recipe, Recipe):
        tokenizer = new_tokenizer(plan.spec, dataset, recipe.vocabulary)
        return Student(
            LlamaForCausalLM(new_config(recipe, tokenizer)), CheckpointTokenizer(tokenizer)
        )
    assert plan.base
    codes = code_tokens(dataset, plan.spec.item_format)
    model = load_for_tuning(plan.base, recipe, codes)
    if not recipe.lora_rank:
        return Student(model, plan.base.tokenizer)
    merge = add_lora(model, recipe.lora_rank, learn_tables=bool(codes))
    return Student(model, plan.base.tokenizer, merge)


def _epochs(end: TrainingState) -> Epochs:
    return {"epochs": round(end.epochs, 3), "chosen_epoch": round(end.chosen_epoch, 3)}
