"""Lists the usual names of a log's columns."""

import re
from collections.abc import Mapping

from edge_rec.data.raw.columns import Role
from edge_rec.data.raw.options import Column, PrepareOptions

_USERS = ("user", "reviewer", "customer", "client", "member", "visitor", "buyer", "account")
_ITEMS = ("item", "product", "movie", "article", "book", "track", "song", "video", "game")
_EVENTS = ("order", "purchase", "transaction", "invoice", "event", "")
_CLOCKS = (*(f"{event}time" for event in _EVENTS), "timeofday")
TIME_NAMES = (
    *("timestamp", "unixreviewtime", "datetime", "ts", "unixtime", "epoch"),
    *("createdat", "purchasedat", "orderedat"),
    *(f"{event}date" for event in _EVENTS),
    *(*_CLOCKS, "reviewtime", "timestampms", "timestamps", "timestamplist"),
)


def _with_ids(nouns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(noun + suffix for suffix in ("id", "no", "number", "code", "") for noun in nouns)


USER_NAMES = (*_with_ids(_USERS), "uid", "username", "customeruniqueid", "sessionid")
ITEM_NAMES = ("parentasin", "asin", *_with_ids(_ITEMS), "iid", "sku", "stockcode", "isbn")

_TITLES = ("title", "movietitle", "producttitle", "itemtitle", "booktitle")
TITLE_NAMES = (*_TITLES, "name", "productname", "itemname")
LOG_TITLE_NAMES = (*_TITLES, "productname", "itemname", "lineitemname", "description")
QUANTITY_NAMES = ("quantity", "qty", "quantityordered", "orderquantity", "lineitemquantity")
ORDER_NAMES = _with_ids(("order", "invoice", "transaction", "basket", "receipt"))
HISTORY_NAMES = (
    "history",
    *(f"history{noun}id" for noun in _ITEMS),
    "historyitemids",
    "itemidlist",
)
ITEM_LIST_NAMES = (
    *(noun + end for end in ("s", "ids", "list", "idlist", "seq", "sequence") for noun in _ITEMS),
    *("skus", "sequence", *HISTORY_NAMES),
)
_ACTIONS = ("event", "action", "behavior", "behaviour", "interaction", "activity", "feedback")
_RECORDS = ("transaction", "order", "lineitem", "line", "invoice", "financial", "payment", "")
_KINDS = (
    *(noun + end for end in ("type", "name", "kind", "") for noun in _ACTIONS),
    *(noun + "type" for noun in _RECORDS),
    *("useraction", "kind"),
)
_STATUSES = (*(noun + "status" for noun in _RECORDS), "state")
HOUR_NAMES = ("hourmin", "hhmm", "hour", "hourofday")

_ASIN = re.compile(r"B[0-9A-Z]{9}|\d{9}[\dX]")
_MIND_USER = re.compile(r"U\d+")
_REVIEWER = re.compile(r"A[0-9A-Z]{7,}")


def log_roles(options: PrepareOptions, found: Mapping[str, str] | None = None) -> list[Role]:
    """Return the roles of a log's row. `found` maps roles to columns that their values chose."""

    def role(name: str, usual: tuple[str, ...], chosen: Column, *, required: bool = False) -> Role:
        is_off = not required and chosen is not None and str(chosen).lower() == "none"
        return Role(name, ()) if is_off else Role(name, usual, chosen, required)

    user, item, time = (
        (found or {}).get(name, getattr(options, f"{name}_column"))
        for name in ("user", "item", "time")
    )
    time, *date_parts = re.split(r",(?! )", time) if isinstance(time, str) else [time]
    has_clock = options.time_column is None and not date_parts
    return [
        role("user", USER_NAMES, user, required=True),
        role("item", (*ITEM_NAMES, *ITEM_LIST_NAMES), item, required=True),
        role("time", TIME_NAMES, time),
        role("clock", (*_CLOCKS, *HOUR_NAMES) if has_clock else (), None),
        role("quantity", QUANTITY_NAMES, options.quantity_column),
        role("title", LOG_TITLE_NAMES, "none" if options.items else options.title_column),
        role("history", HISTORY_NAMES if options.item_column is None else (), None),
        role("order", ORDER_NAMES, options.order_column if options.hold_out != "item" else "none"),
        role("event", _KINDS, options.event_column),
        role("status", _STATUSES if options.event_column is None else (), None),
        *(Role("time", (), part) for part in date_parts),
    ]


def guess_columns(delimiter: str, rows: list[list[str]]) -> list[int | None] | None:
    """Return the columns of the headerless logs of MovieLens, MIND and Amazon (in either order)."""

    def mostly(pattern: re.Pattern[str], column: int) -> bool:
        return sum(bool(pattern.fullmatch(row[column])) for row in rows) > 0.8 * len(rows)

    if rows and len(rows[0]) == 5 and mostly(_MIND_USER, 1) and delimiter == "\t":
        return [1, 3, 2]
    for user, item in ((0, 1), (1, 0)) if rows and len(rows[0]) == 4 else ():
        if delimiter == "::" or (mostly(_REVIEWER, user) and mostly(_ASIN, item)):
            return [user, item, 3]
    return None
