from pathlib import Path
from typing import Annotated

from typer import Option

from edge_rec.cli.options import Json, Only
from edge_rec.cli.serving import Model
from edge_rec.cli.terminal import plain, show
from edge_rec.conversion.update.options import UpdateOptions
from edge_rec.core.locking import reserved
from edge_rec.data.raw.options import PrepareOptions


def command(
    model: Model,
    *,
    out: Annotated[Path, Option(help="The GGUF file to write.")],
    options: UpdateOptions,
    reading: Annotated[
        PrepareOptions, Only("id_column", "title_column", "description_column", "items_encoding")
    ],
    json: Json = False,
) -> None:
    """Add, rename, withdraw or restore the items of a GGUF file, without training."""
    from edge_rec.conversion.update.update import update

    with reserved(out):
        result = update(model, out, options, reading)
    text = "Wrote {file}: {added:,} items added, {renamed:,} renamed, {restored:,} restored, "
    text += "{withdrawn:,} withdrawn, {items:,} to recommend."
    text += "" if result["exposure"] is None else " The new items' exposure is {exposure:g}."
    show(result, json, lambda _: plain(text.format(**result)))
