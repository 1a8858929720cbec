"""`train`: a dataset in, a Hugging Face checkpoint out."""

import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from edge_rec.checkpoint.card import Card, new_checkpoint
from edge_rec.checkpoint.tokenizer import CheckpointTokenizer
from edge_rec.core.errors import UserError
from edge_rec.core.machine import default_threads
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import held_out, training_part
from edge_rec.prompts.encoding import build_prompter
from edge_rec.prompts.items import fingerprint
from edge_rec.prompts.spec import SpecRequest
from edge_rec.train.examples import answer_example, sequence_examples
from edge_rec.train.loop import fit
from edge_rec.train.recipe import BUILT_IN, Recipe
from edge_rec.train.scratch import new_model, new_tokenizer

_VALIDATION_USERS = 2048
_VALIDATION_USERS_PER_MINUTE = 1000
_SECONDS_TO_SAVE = 2.0


def train(
    dataset: Dataset,
    out: Path,
    *,
    request: SpecRequest,
    recipe: Recipe | None = None,
    minutes: float | None = None,
    seed: int = 0,
    started: float | None = None,
) -> dict[str, Any]:
    """Train a small Llama from scratch, within `minutes` of the monotonic time `started`."""
    started = time.monotonic() if started is None else started
    spec = request.completed("semantic" if dataset.codes else "title")
    recipe = recipe or BUILT_IN[spec.item_format]
    minutes = minutes or recipe.minutes
    torch.manual_seed(seed)
    torch.set_num_threads(default_threads())
    transformers_logging.disable_progress_bar()

    tokenizer = new_tokenizer(spec, dataset, recipe.vocabulary)
    prompter = build_prompter(spec, dataset, CheckpointTokenizer(tokenizer), recipe.context)
    numbers = prompter.catalog.numbers
    sequences = [numbers(items) for items in training_part(dataset).values() if len(items) > 1]
    if not sequences:
        raise UserError(
            f"{dataset.label} has nothing to learn from: no user has two items besides the "
            "two that are held out."
        )
    users = min(_VALIDATION_USERS, max(32, round(minutes * _VALIDATION_USERS_PER_MINUTE)))
    validation = [
        answer_example(prompter, numbers(case.history), numbers([case.target])[0])
        for case in held_out(dataset, "valid", users, seed)
    ]

    with new_checkpoint(out) as folder:
        model = new_model(recipe, tokenizer)
        deadline = started + 60 * minutes - _SECONDS_TO_SAVE
        examples = partial(sequence_examples, prompter, sequences)
        outcome = fit(model, examples, validation, recipe, deadline, seed)
        training = {
            **asdict(outcome),
            "parameters": model.num_parameters(),
            "seconds": round(time.monotonic() - started, 1),
            "seed": seed,
            "recipe": recipe.model_dump() | {"minutes": minutes},
        }
        provenance = {
            "source": "trained from scratch",
            "sequences": dataset.sequences_digest,
            "training": training,
        }
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        Card(spec, fingerprint(dataset, spec), provenance=provenance).write(folder)
    return {"checkpoint": str(out), "dataset": dataset.label, **training}
