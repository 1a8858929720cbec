"""A run's model, asked for the probabilities of items that it may not have listed."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.core.reading import file_digest
from edge_rec.data.dataset import Dataset
from edge_rec.evaluation.options import EvalProtocol
from edge_rec.evaluation.protocols.prompts import prompt_for_file, prompter_under
from edge_rec.evaluation.runs.records import RunSummary
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.engines import open_engine
from edge_rec.runtime.engines.base import Capacity
from edge_rec.runtime.files.bundle import bundle_for, has_bundle
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.fitting import fitted_to_file
from edge_rec.runtime.search.paths import scoring_of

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
    protocol = EvalProtocol.model_validate({"protocol": summary["protocol"].get("protocol")})
    prompt = PromptOptions.model_validate(summary["request"])
    bundle = bundle_for(file, dataset, prompt_for_file(file, protocol, prompt, dataset))
    prompter, by_answer = (
        prompter_under(protocol, bundle, file.path),
        protocol.preset.hit == "answer",
    )
    serving = ServingOptions("ggml" if summary["engine"] == "ggml" else "llama")
    if (name := str(summary["protocol"].get("scoring"))) == "catalogue":
        prompter = fitted_to_file(file, prompter, None if has_bundle(file) else dataset, serving)
    catalog, scoring = prompter.catalog, scoring_of(prompter.catalog, name, by_answer=by_answer)
    capacity = Capacity(prompter.longest_prompt + _AT_ONCE * prompter.longest_path, _AT_ONCE + 1)
    with closing(open_engine(file, capacity, serving, scoring.among)) as engine:
        for history, asked in questions:
            seen, items = catalog.numbers(history), sorted(asked)
            tokens = prompter.prompt(seen).tokens
            scores = scoring.after(seen).of_items(engine, tokens, catalog.numbers(items))
            yield dict(zip(items, np.exp(scores).tolist(), strict=True))
