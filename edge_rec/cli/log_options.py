"""The flags that say how a raw log becomes a dataset."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from edge_rec.cli.options import gathering
from edge_rec.data.raw.options import DateOrder, PrepareOptions


def _flag(kind: Any, help: str, *names: str, **more: Any) -> Any:
    return Annotated[kind, Option(*names, help=help, rich_help_panel="A raw log", **more)]


def _column(help: str) -> Any:
    return _flag(str | None, help, metavar="NAME|NUMBER")


with_log_flags = gathering(
    "preparation",
    PrepareOptions,
    {
        "items": _flag(Path | None, "A file of titles. Items that it lacks are dropped."),
        "min_count": _flag(int, "The fewest rows that a user or an item may have.", min=1),
        "min_user_count": _flag(int | None, "The same, for users alone.", min=1),
        "min_item_count": _flag(int | None, "The same, for items alone.", min=1),
        "keep_repeats": _flag(bool, "Keep a user's later rows of an item.", "--keep-repeats"),
        "user_column": _column("The log's column of users."),
        "item_column": _column("The log's column of items."),
        "time_column": _column("The log's column of times, or none for the file's order."),
        "date_order": _flag(DateOrder | None, "Whether 01/02/2024 has the day or the month first."),
        "id_column": _column("The item file's column of ids."),
        "title_column": _column("The item file's column of titles."),
        "description_column": _column("The item file's column of descriptions."),
    },
)
