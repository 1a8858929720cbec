"""What timing needs of a shipped file that has no dataset beside it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.core.machine import default_threads
from edge_rec.data.dataset import Case
from edge_rec.evaluation.models import EvaluatedModel
from edge_rec.evaluation.rankers import SearchRanker
from edge_rec.runtime.engines.footprint import least_memory
from edge_rec.runtime.files.bundle import read_prompter
from edge_rec.runtime.files.checksum import check_weights
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import ScoringName, ServingOptions, chosen_scoring
from edge_rec.runtime.search.fitting import fitted_to_file


def shipped_model(path: Path, serving: ServingOptions, asked: ScoringName | None) -> EvaluatedModel:
    """Return a file's model, with the scoring asked for, or else the one that `serve` uses."""
    check_weights(file := read_gguf(path))
    stored = read_prompter(file)
    scoring = chosen_scoring(asked, corrected=False, titles=stored.spec.item_format == "title")
    serving = replace(serving, scoring=scoring)
    fitted = stored if scoring == "plain" else fitted_to_file(file, stored, None, serving)
    return EvaluatedModel(
        str(path),
        partial(SearchRanker, None if fitted is stored else fitted, None, serving),
        {"threads": serving.threads or default_threads()},
        path,
        least_memory(file, serving),
    )


def drawn_cases(files: Sequence[Path], count: int) -> list[Case]:
    """Return seeded histories of full length, from the items that all the files know."""
    prompters = [read_prompter(read_gguf(path)) for path in files]
    catalog = prompters[0].catalog
    shared = [all(item in other.catalog for other in prompters) for item in catalog.ids]
    if not any(shared):
        raise UserError("These files have no item in common, so time each of them alone.")
    weights = (catalog.popularity + 1.0) * shared
    shape = count, max(prompter.spec.history for prompter in prompters)
    drawn = np.random.default_rng(0).choice(len(weights), shape, p=weights / weights.sum())
    histories = [tuple(catalog.ids[number] for number in row) for row in drawn.tolist()]
    return [Case(str(user), history, history[-1]) for user, history in enumerate(histories)]
