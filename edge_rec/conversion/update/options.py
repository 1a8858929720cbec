"""Declare the options of `update`."""

from pathlib import Path
from typing import Annotated, Self

from annotated_types import Ge, Le
from pydantic import model_validator

from edge_rec.core.errors import UserError
from edge_rec.core.flag import Flag
from edge_rec.core.settings import Options

LEAST_EXPOSURE = -2.0


class UpdateOptions(Options):
    items: Annotated[Path | None, Flag("An item file. Its items are added or renamed.")] = None
    withdraw: Annotated[
        Path | None, Flag("Items to stop recommending: an id or a title on each line.")
    ] = None
    restore: Annotated[Path | None, Flag("Withdrawn items to recommend again, one a line.")] = None
    exposure: Annotated[
        float | None,
        Ge(LEAST_EXPOSURE),
        Le(1),
        Flag(
            "How strongly new atomic or semantic items are recommended, from -2 to 1.",
            shown_default="what costs the old items 0.5%",
        ),
    ] = None
    embedder: Annotated[
        str | None,
        Flag("A text encoder that finds each new item's nearest titles.", shown_default="TF-IDF"),
    ] = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not (self.items or self.withdraw or self.restore):
            raise UserError("Nothing would change. Pass --items, --withdraw or --restore.")
        return self
