"""Reading a log of who took what when."""

import re
from array import array
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.data.raw.columns import Role
from edge_rec.data.raw.formats import read_table
from edge_rec.data.raw.ids import fault_of, plain_id
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.raw.table import DroppedRows, RawTable
from edge_rec.data.raw.times import UNREADABLE, Ints, TimeColumn

_USERS = ("user", "reviewer", "customer", "client", "member", "visitor", "buyer", "account")
_ITEMS = ("item", "product", "movie", "article", "book", "track", "song", "video", "game")
_EVENTS = ("order", "purchase", "transaction", "invoice", "event", "")
_CLOCKS = (*(f"{event}time" for event in _EVENTS), "timeofday")
_TIMES = (
    *("timestamp", "unixreviewtime", "datetime", "ts", "unixtime", "epoch"),
    *("createdat", "purchasedat", "orderedat"),
    *(f"{event}date" for event in _EVENTS),
    *(*_CLOCKS, "reviewtime"),
)


def _with_ids(nouns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(noun + suffix for suffix in ("id", "no", "number", "code", "") for noun in nouns)


USER_NAMES = (*_with_ids(_USERS), "uid", "username", "sessionid")
ITEM_NAMES = ("parentasin", "asin", *_with_ids(_ITEMS), "iid", "sku", "stockcode", "isbn")

_ASIN = re.compile(r"B[0-9A-Z]{9}|\d{9}[\dX]")
_REVIEWER = re.compile(r"A[0-9A-Z]{7,}")
_TIME_OF_DAY = re.compile(r"\s*\d\d?:\d\d")
_FINER_THAN_A_DAY = re.compile(r"\d:\d\d|\d{9}")


@dataclass(frozen=True)
class Log:
    """The rows that could be read, in file order. Users and items are numbers into their ids."""

    format: str
    columns: dict[str, str | None]
    user_ids: list[str]
    item_ids: list[str]
    users: Ints
    items: Ints
    times: tuple[Ints, Ints] | None


def _guess(delimiter: str, rows: list[list[str]]) -> list[int | None] | None:
    """MovieLens and Amazon publish ratings with no header, and Amazon in both orders."""
    if not rows or len(rows[0]) != 4:
        return None

    def mostly(pattern: re.Pattern[str], column: int) -> bool:
        return sum(bool(pattern.fullmatch(row[column])) for row in rows) > 0.8 * len(rows)

    for user, item in ((0, 1), (1, 0)):
        if delimiter == "::" or (mostly(_REVIEWER, user) and mostly(_ASIN, item)):
            return [user, item, 3, None]
    return None


def read_log(path: Path, options: PrepareOptions, drops: DroppedRows) -> Log:
    timeless = str(options.time_column).lower() == "none" and options.time_column is not None
    time = Role("time", ()) if timeless else Role("time", _TIMES, options.time_column)
    roles = [
        Role("user", USER_NAMES, options.user_column, required=True),
        Role("item", ITEM_NAMES, options.item_column, required=True),
        time,
        Role("clock", _CLOCKS if options.time_column is None else (), spare=True),
    ]
    table = read_table(path, roles, _guess, drops)
    timed = table.columns[2] is not None and not timeless
    column = TimeColumn(path, options.date_order)
    lines, raw_users, raw_items, users, items = _gather(table, column if timed else None)

    def drop(reason: str, faulty: np.ndarray) -> None:
        named = lines[faulty & good]
        drops.fault(reason, *named[:100].tolist(), count=len(named))
        good[faulty] = False

    good = np.ones(len(lines), bool)
    user_ids, users = _plain_ids(raw_users, users, lines, path)
    item_ids, items = _plain_ids(raw_items, items, lines, path)
    drop("no user or item", (users < 0) | (items < 0))
    times = column.finish() if timed else None
    if times:
        drop("unreadable time", times[0] == UNREADABLE)
        times = times[0][good], times[1][good]
    _check_mostly_read(path, int(good.sum()), drops)
    columns = {"user": table.columns[0], "item": table.columns[1], "time": None}
    columns["time"] = table.columns[2] if timed else None
    return Log(table.format, columns, user_ids, item_ids, users[good], items[good], times)


def _gather(
    table: RawTable, column: TimeColumn | None
) -> tuple[Ints, list[object], list[object], Ints, Ints]:
    """The one loop over all rows. It keeps numbers only, so that millions of rows stay small."""
    lines, users, items = array("q"), array("q"), array("q")
    user_numbers: dict[object, int] = {}
    item_numbers: dict[object, int] = {}
    for line, (user, item, time, clock) in table.rows:
        if type(user) is not str or type(item) is not str:
            user, item = plain_id(user), plain_id(item)
        lines.append(line)
        users.append(user_numbers.setdefault(user, len(user_numbers)))
        items.append(item_numbers.setdefault(item, len(item_numbers)))
        if clock and not _FINER_THAN_A_DAY.search(str(time)):
            time = _refined(time, str(clock))
        if column:
            column.add(time)
    line_array, user_array, item_array = (np.array(a, np.int64) for a in (lines, users, items))
    return line_array, list(user_numbers), list(item_numbers), user_array, item_array


def _refined(day: object, clock: str) -> object:
    """A date and the column of times beside it, which may be of day, whole, or something else."""
    if _TIME_OF_DAY.match(clock):
        return f"{day} {clock}"
    return clock if _FINER_THAN_A_DAY.search(clock) else day


def _plain_ids(raw: list[object], numbers: Ints, lines: Ints, path: Path) -> tuple[list[str], Ints]:
    """Merge the spellings of each id. A cell without one becomes -1."""
    ids: dict[str, int] = {}
    merged = np.full(len(raw), -1)
    for number, id in enumerate(map(plain_id, raw)):
        if id is not None:
            if fault := fault_of(id):
                line = lines[(numbers == number).argmax()]
                raise UserError(f"{path}, line {line} has the id {id[:40]!r}: {fault}.")
            merged[number] = ids.setdefault(id, len(ids))
    return list(ids), merged[numbers]


def _check_mostly_read(path: Path, read: int, drops: DroppedRows) -> None:
    if not drops.lines and not read:
        raise UserError(f"{path} has no rows.")
    if sum(drops.counts[reason] for reason in drops.lines) > read:
        reason = max(drops.lines, key=drops.counts.__getitem__)
        remedy = "--time-column, which may be none" if "time" in reason else "--user-column"
        raise UserError(
            f"Most rows of {path} cannot be read: {drops.counts[reason]:,} are dropped as "
            f"'{reason}', from line {drops.lines[reason][0]}. Check the file, or pass {remedy}."
        )
