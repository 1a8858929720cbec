"""Fitting the repeat term on validation."""

import numpy as np

from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.checkpoint.resume import Resume
from edge_rec.core.time_budget import TimeBudget
from edge_rec.distill.job import TrainingJob
from edge_rec.prompts.options import PromptOptions
from edge_rec.scoring.fit import RepeatFit
from edge_rec.scoring.repeats import repeat_terms, seen_items
from edge_rec.training.repeat_fit import fit_repeat_term


def test_few_cases_move_a_learned_term_only_a_little_towards_their_own_fit(
    dense, dataset, tmp_path
):
    checkpoint = open_checkpoint(str(dense))
    prompter = prompter_for(checkpoint, dataset, PromptOptions(item_format="semantic"))
    job = TrainingJob(prompter, dataset, 0, TimeBudget.of(1e-9), Resume(tmp_path / "out", "key"))
    seen = seen_items(prompter.catalog, job.sequences)
    learned, new = (
        np.mean(repeat_terms(seen, fit_repeat_term(checkpoint.model(), job, start).weights))
        for start in (RepeatFit.constant(-5), None)
    )
    assert -5 < learned < -4.5 and new > -2.5
