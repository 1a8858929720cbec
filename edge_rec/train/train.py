"""`train`: a dataset in, an ordinary Hugging Face checkpoint out."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaForCausalLM, PreTrainedModel
from transformers.utils import logging as transformers_logging

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.metadata import CheckpointMetadata, new_checkpoint
from edge_rec.checkpoint.resume import PARAMETERS_SAVED_A_SECOND, Resume
from edge_rec.checkpoint.tokenizer import CheckpointTokenizer
from edge_rec.core.errors import UserError
from edge_rec.core.machine import default_threads
from edge_rec.core.reading import digest
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.encoding import build_prompter, natural_spec
from edge_rec.prompts.items import code_tokens, fingerprint
from edge_rec.prompts.spec import ItemFormat, PromptOptions, PromptSpec
from edge_rec.train.job import TrainingJob
from edge_rec.train.loop import Trainer, TrainingState
from edge_rec.train.objectives import NextToken
from edge_rec.train.options import Device
from edge_rec.train.pretrained import add_lora, load_for_tuning
from edge_rec.train.recipe import BUILT_IN, FineTuneRecipe, Recipe
from edge_rec.train.scratch import new_config, new_tokenizer
from edge_rec.train.teacher.stages import train_in_stages

log = logging.getLogger(__name__)

_SECONDS_TO_END = 2.0


@dataclass(frozen=True)
class TrainOptions:
    """The terms of one call, which are no part of a recipe."""

    minutes: float | None = None
    seed: int = 0
    device: Device = "cpu"
    started: float | None = None
    """The `time.monotonic()` from which the minutes count."""


@dataclass(frozen=True)
class Student:
    model: PreTrainedModel
    tokenizer: CheckpointTokenizer
    spec: PromptSpec
    schedule: Recipe | FineTuneRecipe
    source: str
    source_digest: str | None = None
    finish: Callable[[], object] = lambda: None


def train(
    dataset: Dataset,
    out: Path,
    *,
    prompt: PromptOptions,
    recipe: Recipe | None,
    options: TrainOptions,
) -> dict[str, Any]:
    """Train a small Llama from scratch."""
    started = _begin(options)
    natural: ItemFormat = "semantic" if dataset.codes else "title" if dataset.titles else "atomic"
    spec = prompt.completed((recipe and recipe.item_format) or natural)
    recipe = recipe or BUILT_IN[spec.item_format]
    recipe.check_ranker(spec.item_format)
    if spec.item_format == "semantic" and not dataset.codes:
        from edge_rec.train.codes import embedder_for, make_codes

        embedder = embedder_for(dataset)
        log.info("%s has no semantic codes, so they are made, from %s.", dataset.label, embedder)
        dataset = replace(dataset, codes=make_codes(dataset, embedder, options.seed))
        spec = replace(spec, own_codes=True)
    tokenizer = new_tokenizer(spec, dataset, recipe.vocabulary)
    model = LlamaForCausalLM(new_config(recipe, tokenizer))
    student = Student(model, CheckpointTokenizer(tokenizer), spec, recipe, "trained from scratch")
    return _fit_and_save(student, dataset, out, options, started)


def fine_tune(
    base: Checkpoint,
    dataset: Dataset,
    out: Path,
    *,
    prompt: PromptOptions,
    tuning: FineTuneRecipe,
    options: TrainOptions,
) -> dict[str, Any]:
    """Fine-tune a pretrained model, fully or by LoRA. Adapters are merged into what is saved."""
    started = _begin(options)
    if out.resolve() == base.folder.resolve():
        raise UserError(f"--out is the base model itself, which would be lost: {out}.")
    if base.metadata.spec:
        prompt.check(base.metadata.spec, base.name)
    dataset = base.with_own_codes(dataset)
    # Without the chat template: a plain prompt lets every item of a sequence be an example.
    natural = natural_spec(prompt, dataset, base.tokenizer).item_format
    spec = base.metadata.spec or prompt.completed(natural)
    codes = code_tokens(dataset, spec.item_format)
    model = load_for_tuning(base, tuning, codes)
    rank = tuning.lora_rank
    finish = add_lora(model, rank, learn_tables=bool(codes)) if rank else lambda: None
    source = base.provenance["source"]
    student = Student(model, base.tokenizer, spec, tuning, source, base.digest, finish)
    return _fit_and_save(student, dataset, out, options, started)


def _begin(options: TrainOptions) -> float:
    available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.mps.is_available()}
    if not available[options.device]:
        raise UserError(f"torch finds no {options.device} device here. Use --device cpu.")
    torch.manual_seed(options.seed)
    torch.set_num_threads(default_threads())
    transformers_logging.disable_progress_bar()
    return options.started or time.monotonic()


def _fit_and_save(
    student: Student, dataset: Dataset, out: Path, options: TrainOptions, started: float
) -> dict[str, Any]:
    model, spec, seed = student.model, student.spec, options.seed
    prompter = build_prompter(
        spec, dataset, student.tokenizer, model.config.max_position_embeddings
    )
    minutes = options.minutes or student.schedule.minutes
    recipe, catalog = (
        student.schedule.model_dump() | {"minutes": minutes},
        fingerprint(dataset, spec),
    )
    inputs = [student.source_digest, dataset.sequences_digest, catalog, asdict(spec), seed]
    inputs.append(digest(dict(dataset.codes)) if spec.item_format != "title" else None)
    inputs.append(recipe | {"minutes": None})  # A resumed run may be given more time, or less.
    resume = Resume(out, inputs)
    saving = _SECONDS_TO_END + model.num_parameters() / PARAMETERS_SAVED_A_SECOND

    with new_checkpoint(out) as folder:
        job = TrainingJob(prompter, dataset, seed, started + 60 * minutes - saving, resume)
        model.to(options.device)
        if isinstance(schedule := student.schedule, Recipe) and schedule.ranker:
            first, end = train_in_stages(model, job, schedule.ranker, schedule)
        else:
            first, end = None, Trainer(model, NextToken(model), schedule).fit(job)
        student.finish()
        training = _epochs(end) | {
            "ranker": first and _epochs(first),
            "validation_loss": end.validation_loss,
            "parameters": model.num_parameters(),
            "seconds": round(end.seconds + (first.seconds if first else 0), 1),
            "seed": seed,
            "recipe": recipe,
        }
        model.save_pretrained(folder)
        student.tokenizer.inner.save_pretrained(folder)
        origin = {"source": student.source, "sequences": dataset.sequences_digest}
        codes = dataset.codes if spec.own_codes else {}
        CheckpointMetadata(spec, catalog, {}, origin | {"training": training}, codes).write(folder)
    resume.clear()
    return {"checkpoint": str(out), "dataset": dataset.label, **training}


def _epochs(end: TrainingState) -> dict[str, Any]:
    return {"epochs": round(end.epochs, 3), "chosen_epoch": round(end.chosen_epoch, 3)}
