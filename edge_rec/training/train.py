"""`train`: a dataset in, an ordinary Hugging Face checkpoint out."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaForCausalLM, PreTrainedModel
from transformers.utils import logging as transformers_logging

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.device import computing, torch_device
from edge_rec.checkpoint.estimate import Estimate, check_fits
from edge_rec.checkpoint.fitting import fitting_operations, scoring_fit
from edge_rec.checkpoint.metadata import CheckpointMetadata, keep_supplied_codes, new_checkpoint
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.checkpoint.resume import Resume
from edge_rec.checkpoint.tokenizer import CheckpointTokenizer
from edge_rec.checkpoint.weights import weight_files, weights_digest
from edge_rec.core.cache_key import cache_key
from edge_rec.core.errors import UserError
from edge_rec.core.machine import default_threads
from edge_rec.core.provenance import (
    FEWEST_EPOCHS,
    FROM_SCRATCH,
    Epochs,
    Provenance,
    TrainingRecord,
    having_learned_from,
)
from edge_rec.core.reading import digest
from edge_rec.core.time_budget import TimeBudget
from edge_rec.data.all_data import sampled_targets, with_everything
from edge_rec.data.dataset import Dataset
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.loop import TrainingState
from edge_rec.distill.teachers.small_model import item_vectors
from edge_rec.evaluation.leakage import latest_items
from edge_rec.prompts.encoding import build_prompter
from edge_rec.prompts.items import code_tokens, fingerprint
from edge_rec.scoring.fit import NO_PRIORS, ScoringFit
from edge_rec.training.learning import learn
from edge_rec.training.plan import TrainingPlan, plan_small_model, plan_teacher, refit_plan
from edge_rec.training.pretrained import load_for_tuning, tuning_estimate
from edge_rec.training.recipe import FineTuneRecipe, Recipe, built_in
from edge_rec.training.small_model.scratch import new_config, new_tokenizer

log = logging.getLogger(__name__)

_MOST_ITEMS_A_SECOND = 5000
"""With more items a second than this on one thread, no stage could finish an epoch."""
_FIRST_PASS_SHARE = 0.4
"""The largest share of the time that choosing the epochs may take, for --all-data."""
_KEYED_BY_EFFECT = {"recipe", "base", "teacher", "lora", "minutes", "epochs_from", "for_lists"}
"""In place of these options, the cache key has the recipe and the checkpoints that they lead to."""


def train_key(plan: TrainingPlan, *, with_minutes: bool = True) -> str:
    """Return the cache key. A run may resume with other minutes, so that key leaves them out."""
    dataset, spec = plan.dataset, plan.spec
    options = plan.options.model_dump(exclude={"device", *_KEYED_BY_EFFECT})
    options["recipe"] = plan.recipe.model_dump(exclude=set() if with_minutes else {"minutes"})
    options["recipe"].pop("codes_at_forks", None)  # It counts only where it has an effect.
    options |= {"codes_at_forks": True} if plan.tunes_codes_at_forks else {}
    inputs = [dataset.sequences_digest, fingerprint(dataset, spec), plan.base and plan.base.digest]
    if spec.item_format != "title":  # The ranker builds its rows from codes, in either format.
        inputs.append(digest([dict(dataset.codes), built_in("ranker-blocks").model_dump()]))
    if isinstance(plan.recipe, Recipe) and plan.recipe.ranker:
        inputs.append(digest(dict(dataset.titles)))
    if plan.teacher:
        inputs.append(plan.teacher.digest)
    elif plan.needs_teacher:
        inputs.append(train_key(plan_small_model(dataset, spec.history, plan.options)))
    inputs += ["lists"] * plan.options.for_lists
    if plan.options.epochs_from:
        inputs.append(open_checkpoint(plan.options.epochs_from).digest)
    if plan.makes_codes:
        inputs.append(digest([dict(dataset.titles), dict(dataset.descriptions)]))
    return cache_key("train", [options, spec.as_stored()], inputs)


@computing()
def train(plan: TrainingPlan, out: Path, started: float | None = None) -> dict[str, Any]:
    """Train a small Llama from scratch, or fine-tune a pretrained model.

    The minutes count from `started`, a `time.monotonic()`.
    """
    budget, device = TimeBudget.of(plan.recipe.minutes, started), torch_device(plan.options.device)
    spec, seed = plan.spec, plan.options.seed
    if out.resolve() in {given.folder.resolve() for given in (plan.base, plan.teacher) if given}:
        raise UserError(f"--out is the base model or the teacher, which would be lost: {out}.")
    if plan.base and isinstance(plan.recipe, FineTuneRecipe):
        check_fits(tuning_estimate(plan.base, plan.recipe), device, out)
        # Whatever the device, the result is merged and saved at float32 on the CPU.
        check_fits(Estimate(memory=4 * plan.base.parameters), torch.device("cpu"), out)
    torch.manual_seed(seed)
    transformers_logging.disable_progress_bar()
    resume = Resume(out, train_key(plan, with_minutes=False))
    dataset = _with_new_codes(plan, resume) if plan.makes_codes else plan.dataset
    repeats = None
    if plan.options.all_data:
        chosen = _chosen_on_validation(plan, resume)
        plan, dataset = refit_plan(plan, chosen), with_everything(dataset)
        repeats = chosen.metadata.fit.repeats
    recipe = plan.recipe
    model, tokenizer, new_tokens = _initial_model(plan, dataset)
    model.to(device)
    prompter = build_prompter(spec, dataset, tokenizer, model.config.max_position_embeddings)
    for_lists = plan.options.for_lists
    fit = plan.base.metadata.fit.plain if plan.base and not for_lists else ScoringFit()
    if plan.base and plan.tunes_codes_at_forks:
        fit = ScoringFit(plan.base.metadata.fit.scale or 1.0, NO_PRIORS, fit.repeats)
    elif plan.base and isinstance(recipe, FineTuneRecipe) and recipe.teacher and not for_lists:
        if (fitting := Estimate(fitting_operations(plan.base, prompter, dataset))).is_long:
            log.info(
                "Unless it is cached, fitting catalogue scoring takes about %d of the %g minutes.",
                *(math.ceil(fitting.seconds(device) / 60), recipe.minutes),
            )
        fit = scoring_fit(plan.base, prompter, dataset)
    budget = budget.less_saving(model.num_parameters())

    with new_checkpoint(out) as folder:
        share, fit = _affordable_share(plan), fit.for_training()
        job = TrainingJob(prompter, dataset, seed, budget, resume, share, fit, for_lists)
        teacher = _teacher_of(plan, resume)
        # A list in free text has no scores that the repeat term could change.
        fits_repeats = not (repeats or for_lists)
        learned = learn(model, new_tokens, teacher, job, recipe, fits_repeats=fits_repeats)
        end, first = learned.end, learned.ranker
        fit = replace(learned.fit, repeats=repeats or learned.fit.repeats)
        epochs = _epochs(end, job.share)
        training: TrainingRecord = {
            "epochs": epochs["epochs"],
            "chosen_epoch": epochs["chosen_epoch"],
            "ranker": _epochs(first, job.share) if first else None,
            "validation_loss": end.validation_loss,
            "parameters": model.num_parameters(),
            "seconds": round(end.seconds + (first.seconds if first else 0), 1),
            "seed": seed,
            "recipe": recipe.model_dump(),
        }
        if learned.teacher_weights:
            training["teacher_weights"] = learned.teacher_weights
        if fit.has_priors and end.chosen_epoch:
            training["at_forks"] = True
        model.cpu().save_pretrained(folder)
        tokenizer.inner.save_pretrained(folder)
        provenance = _provenance(plan, dataset, teacher, training)
        provenance["origin"] = weights_digest(weight_files(folder))
        codes = dataset.codes if spec.own_codes else {}
        if spec.item_format == "semantic" and not codes:
            keep_supplied_codes(dataset.codes, folder)
        catalog = fingerprint(dataset, spec)
        CheckpointMetadata(spec, catalog, {}, provenance, codes, fit, plan.answering).write(folder)
    resume.clear()
    if kept_base := bool(plan.base and not end.chosen_epoch):
        log.warning(
            "Tuning made %s no better on the validation targets, so %s has its weights unchanged.",
            *(plan.options.base, out),
        )
    elif training["epochs"] < FEWEST_EPOCHS:
        log.warning(
            "%s has hardly trained: there was time for %.1f%% of one pass over the data. Its lists "
            "may be poor. Raise --minutes.",
            *(out, 100 * training["epochs"]),
        )
    return {
        "checkpoint": str(out),
        "dataset": dataset.label,
        "all_data": plan.options.all_data,
        "kept_base": kept_base,
        **training,
    }


def _affordable_share(plan: TrainingPlan) -> float:
    if plan.options.device != "cpu":
        return 1.0
    most = _MOST_ITEMS_A_SECOND * default_threads() * max(60 * plan.recipe.minutes, 30)
    return min(1.0, most / sum(map(len, plan.dataset.sequences.values())))


def _teacher_of(plan: TrainingPlan, resume: Resume) -> Checkpoint | None:
    if plan.needs_teacher:
        return _trained_first(plan_teacher(plan), "teacher", resume)
    return plan.teacher


def _with_new_codes(plan: TrainingPlan, resume: Resume) -> Dataset:
    """An LLM's codes cluster its teacher's item vectors.

    The teacher's logit for an item is then nearly a sum over the item's tokens. With other codes,
    the LLM has to memorise each prefix, for which a CPU has no time.
    """
    # scikit-learn is slow to import.
    from edge_rec.training.codes import codes_of, embedder_for, make_codes

    dataset, seed = plan.dataset, plan.options.seed
    if plan.tunes_codes_at_forks and (teacher := _teacher_of(plan, resume)):
        log.info("The semantic codes are made from the small model's item vectors.")
        vectors = item_vectors(teacher, dataset).numpy()
        return replace(dataset, codes=codes_of(dataset, vectors, seed))
    embedder = embedder_for(dataset)
    log.info("%s has no semantic codes, so they are made, from %s.", dataset.label, embedder)
    return replace(dataset, codes=make_codes(dataset, embedder, seed))


def _initial_model(
    plan: TrainingPlan, dataset: Dataset
) -> tuple[PreTrainedModel, CheckpointTokenizer, list[int]]:
    """Return the model, its tokenizer, and the tokens that a pretrained one has gained."""
    if isinstance(recipe := plan.recipe, Recipe):
        tokenizer = new_tokenizer(plan.spec, dataset, recipe.vocabulary)
        return LlamaForCausalLM(new_config(recipe, tokenizer)), CheckpointTokenizer(tokenizer), []
    assert plan.base
    codes = code_tokens(dataset, plan.spec.item_format)
    model, new_tokens = load_for_tuning(plan.base, recipe, codes)
    return model, plan.base.tokenizer, new_tokens


def _chosen_on_validation(plan: TrainingPlan, resume: Resume) -> Checkpoint:
    if plan.options.epochs_from:
        return open_checkpoint(plan.options.epochs_from)
    recipe = plan.recipe.model_copy(update={"minutes": _FIRST_PASS_SHARE * plan.recipe.minutes})
    options = plan.options.replace(all_data=False)
    return _trained_first(replace(plan, recipe=recipe, options=options), "held-out", resume)


def _trained_first(plan: TrainingPlan, name: str, resume: Resume) -> Checkpoint:
    """Train a model into the unfinished work's folder, so that a resumed run has the same one."""
    folder = resume.place_for(f"{name}-{train_key(plan, with_minutes=False)[:12]}")
    if not folder.exists():
        train(plan, folder)
    torch.manual_seed(plan.options.seed)
    return open_checkpoint(str(folder))


def _provenance(
    plan: TrainingPlan, learned: Dataset, teacher: Checkpoint | None, training: TrainingRecord
) -> Provenance:
    sequences = learned.sequences_digest
    provenance: Provenance = {
        "source": plan.base.provenance["source"] if plan.base else FROM_SCRATCH,
        "sequences": sequences,
        "seen_sequences": [sequences],
        "latest_items": latest_items(learned),
        "training": training,
    }
    if plan.options.all_data:
        provenance["all_data"], provenance["trained_targets"] = True, sampled_targets(plan.dataset)
    for source in filter(None, [plan.base, teacher]):
        provenance = having_learned_from(provenance, source.provenance)
    return provenance


def _epochs(end: TrainingState, share: float) -> Epochs:
    epochs, chosen = (round(share * count, 3) for count in (end.epochs, end.chosen_epoch))
    return {"epochs": epochs, "chosen_epoch": chosen}
