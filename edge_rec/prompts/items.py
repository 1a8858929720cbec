"""A dataset's items as an item format writes them."""

from edge_rec.core.errors import UserError
from edge_rec.core.reading import digest
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.spec import ItemFormat, PromptSpec


def item_texts(dataset: Dataset, item_format: ItemFormat) -> dict[str, str]:
    """The catalogue, in order: each item's id and its text in a prompt."""
    if item_format == "semantic":
        if not dataset.codes:
            raise UserError(
                f"{dataset.label} has no semantic codes. Put {dataset.name}.index.json in its "
                "folder, or pass --index FILE."
            )
        if missing := dataset.occurring.difference(dataset.codes):
            raise UserError(
                f"{len(missing)} items of {dataset.label} have no semantic code, such as "
                f"{min(missing)!r}. Is the index another dataset's?"
            )
        coded = (item for item in dataset.items if item in dataset.codes)
        return {item: "".join(dataset.codes[item]) for item in coded}
    if not any(dataset.titles.get(item) for item in dataset.occurring):
        raise UserError(
            f"{dataset.label} has no titles. Put {dataset.name}.item.json in its folder, "
            "or use a model with --item-format semantic."
        )
    listed = (item for item in dataset.items if item in dataset.titles or item in dataset.occurring)
    return {item: dataset.titles.get(item) or f"Item {item}" for item in listed}


def fingerprint(dataset: Dataset, spec: PromptSpec) -> str:
    """Identifies a catalogue by just what prompts use of it."""
    return digest(item_texts(dataset, spec.item_format))


def check_catalog(dataset: Dataset, spec: PromptSpec, expected: str, model: object) -> None:
    """Refuse a dataset whose catalogue is not the one that a model was built for."""
    try:
        found = fingerprint(dataset, spec)
    except UserError as error:
        raise UserError(f"{model} writes items as {spec.item_format!r}, but {error}") from error
    if found != expected:
        what = "codes" if spec.item_format == "semantic" else "titles"
        raise UserError(
            f"{dataset.label} does not match {model}: the model was built for another "
            f"catalogue, with other items or other {what}.\n"
            "Pass the dataset (and the --index, if any) that it was built with."
        )
