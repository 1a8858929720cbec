"""The options of `prepare`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge

from edge_rec.core.flag import Flag
from edge_rec.core.settings import Options

DateOrder = Literal["dmy", "mdy", "ymd"]
Column = str | int | None
"""A name, or a number from 1. None leaves the column to be found."""

_flag = partial(Flag, panel="A raw log")
_column = partial(_flag, metavar="NAME|NUMBER")


class PrepareOptions(Options):
    items: Annotated[Path | None, _flag("A file of titles. Items that it lacks are dropped.")] = (
        None
    )
    min_count: Annotated[int, Ge(0), _flag("The fewest rows that a user or an item may have.")] = 5
    min_user_count: Annotated[int | None, Ge(0), _flag("The same, for users alone.")] = None
    min_item_count: Annotated[int | None, Ge(0), _flag("The same, for items alone.")] = None
    keep_repeats: Annotated[bool, _flag("Keep a user's later rows of an item.")] = False
    user_column: Annotated[Column, _column("The log's column of users.")] = None
    item_column: Annotated[Column, _column("The log's column of items.")] = None
    time_column: Annotated[
        Column, _column("The log's column of times, or none for the file's order.")
    ] = None
    date_order: Annotated[
        DateOrder | None, _flag("Whether 01/02/2024 has the day or the month first.")
    ] = None
    id_column: Annotated[Column, _column("The item file's column of ids.")] = None
    title_column: Annotated[Column, _column("The item file's column of titles.")] = None
    description_column: Annotated[Column, _column("The item file's column of descriptions.")] = None
