"""Declares the options of `prepare`."""

import codecs
import re
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

from annotated_types import Ge
from pydantic import AfterValidator, BeforeValidator, model_validator

from edge_rec.core.flag import Flag
from edge_rec.core.settings import Options

DateOrder = Literal["dmy", "mdy", "ymd"]
Column = str | int | None
"""A column is a name, or a number from 1. None leaves it to be found."""

Ids = str | int | None


def _codec(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("there is no such encoding") from None
    return codecs.lookup(name).name


def _held_out(given: object) -> str | None:
    if given is None:
        return None
    if (text := str(given).strip()).lower() in ("item", "order"):
        return text.lower()
    try:
        datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("it is item, order, or a date such as 2024-11-01") from None
    return text


def _zones(given: str | None) -> str | None:
    zones = given and given.upper().replace(" ", "")
    if zones and not all(re.fullmatch(r"[A-Z]+=[+-][01]\d:?[0-5]\d", z) for z in zones.split(",")):
        raise ValueError("each zone has its offset from UTC, such as IST=+05:30,CST=-06:00")
    return zones


Encoding = Annotated[str, AfterValidator(_codec)]
_flag = partial(Flag, panel="A raw log and its item file")
_column = partial(_flag, metavar="NAME|NUMBER")


class PrepareOptions(Options):
    items: Annotated[Path | None, _flag("A file of titles. Items that it lacks are dropped.")] = (
        None
    )
    min_count: Annotated[int, Ge(0), _flag("The fewest rows that a user or an item may have.")] = 5
    min_user_count: Annotated[int | None, Ge(0), _flag("--min-count for users only.")] = None
    min_item_count: Annotated[int | None, Ge(0), _flag("--min-count for items only.")] = None
    keep_listed: Annotated[
        bool, _flag("Keep every item of --items in the catalogue, however few rows it has.")
    ] = False
    keep_repeats: Annotated[bool, _flag("Keep repeat purchases of the same item.")] = False
    drop_repeats: Annotated[bool, _flag("Drop repeat purchases from a shop's log too.")] = False
    cases: Annotated[
        Literal["row", "user"] | None,
        _flag(
            "Whether each row of a given split is a case, or all of a user's rows are one.",
            shown_default="row if the rows have histories, else user",
        ),
    ] = None
    hold_out: Annotated[
        str | None,
        BeforeValidator(_held_out),
        _flag(
            "Each user's last item or last order, or the first order from a date on.",
            metavar="item|order|DATE",
            shown_default="order for a shop's log, else item",
        ),
    ] = None
    order_column: Annotated[
        Column, _column("The log's column of orders, or none to go by equal times.")
    ] = None
    user_column: Annotated[Column, _column("The log's column of users.")] = None
    item_column: Annotated[Column, _column("The log's column of items.")] = None
    item_separator: Annotated[
        str | None, _flag("What separates the items that one cell lists, or none.", metavar="TEXT")
    ] = None
    time_column: Annotated[
        Column,
        _column("The log's column of times, YEAR,MONTH,DAY, or none for the file's order."),
    ] = None
    date_order: Annotated[
        DateOrder | None, _flag("Whether 01/02/2024 has the day or the month first.")
    ] = None
    time_format: Annotated[str | None, _flag("The times' format for strptime, such as %d%m%y.")] = (
        None
    )
    time_zones: Annotated[
        str | None,
        AfterValidator(_zones),
        _flag("What ambiguous zones mean, such as IST=+05:30,CST=-06:00."),
    ] = None
    encoding: Annotated[Encoding | None, _flag("The encoding, if not UTF-8, such as cp1250.")] = (
        None
    )
    items_encoding: Annotated[
        Encoding | None, _flag("The item file's encoding, if it differs.")
    ] = None
    drop_users: Annotated[Ids, _flag("User ids to drop, such as 0,guest.")] = None
    drop_items: Annotated[Ids, _flag("Item ids to drop, such as POST,BANK CHARGES.")] = None
    keep_ids: Annotated[Ids, _flag("Ids that only look like a missing value or a charge.")] = None
    quantity_column: Annotated[
        Column, _column("The column of quantities, or none. A negative one is a return.")
    ] = None
    event_column: Annotated[Column, _column("The column of the rows' kinds, or none.")] = None
    events: Annotated[
        Ids,
        _flag(
            "The kinds of event to keep, such as cart,purchase.",
            shown_default="all but removals, cancellations and the like",
        ),
    ] = None
    id_column: Annotated[Column, _column("The item file's column of ids.")] = None
    title_column: Annotated[
        Column, _column("The column of titles, in the item file or else the log.")
    ] = None
    description_column: Annotated[Column, _column("The item file's column of descriptions.")] = None

    @model_validator(mode="after")
    def _repeats_are_kept_or_dropped(self) -> Self:
        if self.keep_repeats and self.drop_repeats:
            raise ValueError("Pass only one of --keep-repeats and --drop-repeats")
        return self
