"""Was a model from elsewhere trained on this index?

Every index uses the same token names, so a wrong one raises no error. It only gives figures
near zero. But a model scores its own codes above the same codes dealt to other items.
"""

import logging
import math
from contextlib import closing
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from edge_rec.core import progress
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import sample_order, training_examples
from edge_rec.prompts.prompter import Prompter
from edge_rec.runtime.engines import open_engine
from edge_rec.runtime.engines.base import Capacity
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.search.paths import item_scores
from edge_rec.scoring.fit import ScoringFit
from edge_rec.scoring.scorer import PlainScorer

log = logging.getLogger(__name__)

_FEWEST_USERS, _MOST_USERS = 16, 128
_STANDARD_ERRORS = 3.5
"""The threshold is high, because the test is repeated after every user."""


def check_codes(path: Path, prompter: Prompter, dataset: Dataset) -> None:
    """Warn unless true codes clearly beat shuffled ones on training histories."""
    sequences = training_examples(dataset)
    users = sample_order(list(sequences), 0)[:_MOST_USERS]
    if len(users) < _FEWEST_USERS:
        return
    paths, rng = prompter.catalog.paths, np.random.default_rng(0)
    scorer, leads = PlainScorer(prompter, ScoringFit()), []
    with (
        closing(open_engine(read_gguf(path), Capacity(prompter.longest_sequence, 1))) as engine,
        progress.task("Checking that the model knows these codes", len(users), "users") as update,
    ):

        def score(items: list[int]) -> float:
            prompt = prompter.prompt(items[:-1]).tokens
            return item_scores(engine, scorer, prompt, items[-1:])[0]

        for user in users:
            if len(items := prompter.catalog.known_numbers(sequences[user])) < 2:
                continue
            leads.append(score(items) - score(rng.permutation(len(paths))[items].tolist()))
            update(len(leads), "")
            enough = len(leads) >= _FEWEST_USERS
            if enough and fmean(leads) > _STANDARD_ERRORS * stdev(leads) / math.sqrt(len(leads)):
                return
    if not leads:
        return
    log.warning(
        "On %d training histories, the true codes score no better than shuffled ones (%+.2f in "
        "log-probability). The model was probably trained on other codes with the same token "
        "names, or with another prompt: pass its own --index and --template.",
        *(len(leads), fmean(leads)),
    )
