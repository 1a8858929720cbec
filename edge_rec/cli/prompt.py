import logging
from pathlib import Path
from typing import Annotated

from rich.console import Group
from typer import Argument, Option

from edge_rec.cli.options import Data, Index, Json, Only
from edge_rec.cli.terminal import plain, show
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import case_of
from edge_rec.evaluation.options import EvalProtocol
from edge_rec.prompts.options import PromptOptions

log = logging.getLogger(__name__)


def command(
    model: Annotated[Path, Argument(metavar="FILE.gguf", help="Any GGUF file.")],
    *,
    data: Data,
    user: Annotated[str, Option(help="A user's id in the dataset.")],
    protocol: Annotated[
        EvalProtocol,
        Only(
            "protocol", "split", "search", "cutoffs", "candidates", "list_template", "list_tokens"
        ),
    ],
    request: PromptOptions,
    index: Index = None,
    json: Json = False,
) -> None:
    """Show the prompt that `eval` gives a model for one user, and the right answer."""
    from edge_rec.evaluation.shown_prompt import prompt_of_case
    from edge_rec.runtime.files.gguf_file import read_gguf
    from edge_rec.runtime.files.tokenizer import FileTokenizer

    file, dataset = read_gguf(model), load_dataset(data, index)
    case = case_of(dataset, user, protocol.split)
    prompter, prompt = prompt_of_case(file, dataset, case, protocol, request)
    catalog = prompter.catalog
    if prompt.dropped:
        log.warning("The %d oldest items did not fit the prompt.", prompt.dropped)
    path = catalog.paths[catalog.number_of[case.target]] if case.target in catalog else []
    with FileTokenizer(file) as tokenizer:
        text, answer = tokenizer.decode(prompt.tokens[len(tokenizer.bos) :]), tokenizer.decode(path)
    if not prompter.spec.opening.startswith(" "):
        text = text.removeprefix(" ")  # SentencePiece's own, at the start of every text.
    view = Group(
        plain(f"User {user} of {dataset.label}, {len(prompt.tokens)} tokens", "bold"),
        plain(text),
        plain(str(prompt.tokens), "dim"),
        plain(f"\nHeld-out item {case.target}", "bold"),
        plain(answer.strip("\n")),
        plain(str(path), "dim"),
    )
    result = {
        "text": text,
        "tokens": prompt.tokens,
        "target": case.target,
        "target_tokens": path,
        "dropped_items": prompt.dropped,
        "synthetic": dataset.synthetic,
    }
    show(result, json, lambda _: view)
