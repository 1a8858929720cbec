"""A run's model, asked for the probabilities of items that it may not have listed."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.core.reading import file_digest
from edge_rec.data.dataset import Dataset
from edge_rec.evaluation.models import measured_prompter_and_fit, resolved_file
from edge_rec.evaluation.options import EvalProtocol, ExecutionOptions
from edge_rec.evaluation.runs.records import RunSummary
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.engines import open_engine
from edge_rec.runtime.engines.base import Capacity
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.search.paths import item_scores
from edge_rec.scoring.scorer import scorer_for

_AT_ONCE = 16


def model_file(folder: Path, summary: RunSummary) -> Path:
    if not (path := (folder / str(summary["model_path"])).resolve()).is_file():
        raise UserError(f"The model of {folder} is no longer at {path}.")
    if file_digest(path) != summary["model_sha256"]:
        raise UserError(f"{path} has changed since {folder} was made. Evaluate it again.")
    return path


def probabilities(
    folder: Path,
    summary: RunSummary,
    dataset: Dataset,
    questions: Sequence[tuple[Sequence[str], Collection[str]]],
) -> Iterator[dict[str, float]]:
    """Yield the probability of each question's items after its history."""
    file = read_gguf(model_file(folder, summary))
    protocol = EvalProtocol.of_run(summary["protocol"])
    prompt = PromptOptions.model_validate(summary["request"])
    execution = ExecutionOptions().replace(engine=summary["engine"])
    bundle, _, serving = resolved_file(file, dataset, protocol, prompt, execution)
    prompter, fit = measured_prompter_and_fit(file, bundle, serving, dataset)
    scorer = scorer_for(prompter, fit.under(serving.scoring), by_answer=serving.by_answer)
    catalog = prompter.catalog
    capacity = Capacity(prompter.longest_prompt + _AT_ONCE * prompter.longest_path, _AT_ONCE + 1)
    with closing(open_engine(file, capacity, serving, scorer.among)) as engine:
        for history, asked in questions:
            seen, items = catalog.numbers(history), sorted(asked)
            tokens = prompter.prompt(seen).tokens
            scores = item_scores(engine, scorer.after(seen), tokens, catalog.numbers(items))
            yield dict(zip(items, np.exp(scores).tolist(), strict=True))
