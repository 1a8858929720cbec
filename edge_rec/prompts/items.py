"""A dataset's items as an item format writes them."""

from edge_rec.core.errors import UserError
from edge_rec.core.reading import digest
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.spec import ItemFormat, PromptSpec


def item_codes(dataset: Dataset, item_format: ItemFormat) -> dict[str, tuple[str, ...]]:
    """Return the tokens of their own that a format gives each item. Titles have none."""
    if item_format == "title":
        return {}
    if item_format == "atomic":
        return {item: (f"<item_{item}>",) for item in dataset.items}
    if not dataset.codes:
        raise UserError(
            f"{dataset.label} has no semantic codes. Put {dataset.name}.index.json in its "
            "folder, or pass --index FILE. For a model still to be trained, `index` makes one."
        )
    if missing := dataset.occurring.difference(dataset.codes):
        raise UserError(
            f"{len(missing)} items of {dataset.label} have no semantic code, such as "
            f"{min(missing)!r}. Is the index another dataset's?"
        )
    return {item: dataset.codes[item] for item in dataset.items if item in dataset.codes}


def code_tokens(dataset: Dataset, item_format: ItemFormat) -> list[str]:
    return sorted({token for code in item_codes(dataset, item_format).values() for token in code})


def answer_texts(dataset: Dataset, item_format: ItemFormat) -> dict[str, str]:
    """Return the catalogue, in order: each item's id, and its text as an answer."""
    if item_format != "title":
        return {item: "".join(code) for item, code in item_codes(dataset, item_format).items()}
    dataset = dataset.with_texts()
    if not any(dataset.titles.get(item) for item in dataset.occurring or dataset.items):
        raise UserError(
            f"{dataset.label} has no titles. Put {dataset.name}.item.json in its folder, "
            "or use a model with --item-format semantic."
        )
    listed = (item for item in dataset.items if item in dataset.titles or item in dataset.occurring)
    return {item: dataset.titles.get(item) or f"Item {item}" for item in listed}


def history_texts(dataset: Dataset, spec: PromptSpec) -> dict[str, str]:
    """Return each item's text in a history: its title, and its description if asked for."""
    texts = answer_texts(dataset, "title")
    if not spec.descriptions:
        return texts
    dataset = dataset.with_texts()
    if not any(dataset.descriptions.values()):
        raise UserError(f"{dataset.label} has no descriptions. Leave out --descriptions.")
    described = {item: text for item, text in dataset.descriptions.items() if text}
    return {i: f"{text}: {described[i]}" if i in described else text for i, text in texts.items()}


def fingerprint(dataset: Dataset, spec: PromptSpec) -> str:
    """Return a hash of just what prompts use of a catalogue."""
    if spec.item_format == "title":
        if dataset.index_given:
            raise UserError("--index gives semantic codes, which titles do not use. Leave it out.")
        return digest(history_texts(dataset, spec))
    codes = dataset.items if spec.own_codes else answer_texts(dataset, spec.item_format)
    return digest([codes, history_texts(dataset, spec)] if spec.titles else codes)


def fingerprint_for(dataset: Dataset, spec: PromptSpec, model: object) -> str:
    """Return the fingerprint, or refuse a dataset that cannot fill the model's prompt."""
    try:
        return fingerprint(dataset, spec)
    except UserError as error:
        raise UserError(f"{model} writes items as {spec.item_format!r}, but {error}") from error


def check_catalog(dataset: Dataset, spec: PromptSpec, expected: str, model: object) -> None:
    """Refuse a dataset whose catalogue is not the one that a checkpoint was built for."""
    if fingerprint_for(dataset, spec, model) != expected:
        what = "texts" if spec.item_format == "title" else "codes" + " or texts" * spec.titles
        raise UserError(
            f"{dataset.label} does not match {model}: the model was built for another "
            f"catalogue, with other items or other {what}.\n"
            "Pass the dataset (and the --index, if any) that it was built with. For a later "
            "export, `train --base` it on that."
        )
