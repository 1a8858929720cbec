"""What `prepare` is asked to do. Importing this imports nothing heavy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

DateOrder = Literal["dmy", "mdy", "ymd"]


@dataclass(frozen=True)
class PrepareOptions:
    """A column is given by its name, or by its number from 1. None leaves it to be found."""

    items: Path | None = None
    min_count: int = 5
    min_user_count: int | None = None
    min_item_count: int | None = None
    keep_repeats: bool = False
    user_column: str | int | None = None
    item_column: str | int | None = None
    time_column: str | int | None = None
    date_order: DateOrder | None = None
    id_column: str | int | None = None
    title_column: str | int | None = None
    description_column: str | int | None = None
