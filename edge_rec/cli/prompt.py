"""edge-rec prompt"""

import logging
from typing import Annotated

from rich.console import Group
from typer import Option

from edge_rec.cli.options import Data, GgufPath, Index, Json, SplitName
from edge_rec.cli.terminal import plain, show
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import case_of
from edge_rec.prompts.items import check_catalog, item_texts

log = logging.getLogger(__name__)


def command(
    model: GgufPath,
    *,
    data: Data,
    user: Annotated[str, Option(help="A user's id in the dataset.")],
    split: SplitName = "test",
    index: Index = None,
    json: Json = False,
) -> None:
    """Show the prompt that `eval` gives a model for one user, and the right answer."""
    from edge_rec.runtime.bundle import read_bundle
    from edge_rec.runtime.gguf_file import read_gguf

    bundle, dataset = read_bundle(read_gguf(model)), load_dataset(data, index)
    prompter, catalog = bundle.prompter, bundle.prompter.catalog
    check_catalog(dataset, prompter.spec, bundle.fingerprint, model)
    case = case_of(dataset, user, split)
    prompt = prompter.prompt(catalog.numbers(case.history))
    if prompt.dropped:
        log.warning("The %d oldest items did not fit the context.", prompt.dropped)
    texts = item_texts(dataset, prompter.spec.item_format)
    text = prompter.spec.render([texts[catalog.ids[item]] for item in prompt.items])
    path = catalog.paths[catalog.numbers([case.target])[0]]
    view = Group(
        plain(f"User {user} of {dataset.label}, {len(prompt.tokens)} tokens", "bold"),
        plain(text),
        plain(str(prompt.tokens), "dim"),
        plain(f"\nHeld-out item {case.target}", "bold"),
        plain(texts[case.target]),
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
