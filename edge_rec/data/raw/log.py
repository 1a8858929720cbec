"""Reads a log of who took what when, from one file or several."""

import re
from array import array
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.data.log import Ints, Log
from edge_rec.data.log_titles import LogTitles
from edge_rec.data.raw.columns import normalize_name
from edge_rec.data.raw.events import EventFilter
from edge_rec.data.raw.formats import read_table
from edge_rec.data.raw.ids import id_fault, listed_ids, plain_id
from edge_rec.data.raw.list_cells import one_item_a_row
from edge_rec.data.raw.log_columns import HOUR_NAMES, ITEM_LIST_NAMES, guess_columns, log_roles
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.raw.table import DroppedRows, RawTable
from edge_rec.data.raw.times import UNREADABLE, TimeColumn

_TIME_OF_DAY = re.compile(r"\s*\d\d?:\d\d")
FINER_THAN_A_DAY = re.compile(r"\d:\d\d|\d{9}")
_PACKED_DAY = re.compile(r"(19\d\d|20\d\d)(0\d|1[012])([0-3]\d)")
_NEGATIVE = re.compile(r"\s*([-−(]\s*[\d.,]*[1-9]|[\d.,]+-)")
_NO_ID = "no user or item"


class LogFiles:
    """Reads a log's files once. It keeps only numbers, so that millions of rows stay small."""

    def __init__(
        self, paths: Sequence[Path], options: PrepareOptions, found: Mapping[str, str] | None = None
    ) -> None:
        self._options, self._found = options, dict(found or {})
        self.source = ", ".join(map(str, paths))
        self.drops: dict[Path, DroppedRows] = {}
        self._lines, self._users, self._items = array("q"), array("q"), array("q")
        self._user_numbers: dict[object, int] = {}
        self._item_numbers: dict[object, int] = {}
        self._orders, self._order_numbers = array("q"), dict[object, int]()
        self._times = TimeColumn(self.source, options)
        self._events = EventFilter(options.events)
        self._titles = LogTitles(named=options.title_column is not None)
        self._kept, roles = listed_ids(options.keep_ids), log_roles(options, found)
        tables, ends, timed = [], list[int](), False
        for path in paths:
            table = read_table(path, roles, options.encoding, "--encoding", guess_columns)
            self.drops[path] = table.drops
            tables.append(one_item_a_row(table, options.item_separator))
            earlier, timed = timed, bool(tables[-1].columns[2] and roles[2].usual)
            if ends and timed != earlier:
                raise UserError(
                    f"Only one of {paths[0]} and {path} has times. Pass --time-column, which "
                    "may be none."
                )
            self._gather(path, tables[-1], timed=timed)
            ends.append(len(self._lines))
        self._files = np.repeat(np.arange(len(paths), dtype=np.int32), np.diff([0, *ends]))
        self.format, taken = tables[0].format, tables[0].columns
        is_guess = options.item_column is None and options.item_separator is None
        has_lists = any(table.has_lists for table in tables)
        if is_guess and not has_lists and normalize_name(taken[1] or "") in ITEM_LIST_NAMES:
            raise UserError(
                f"Cannot tell which column of {paths[0]} holds the item, since {taken[1]!r} "
                "holds no lists. Pass --item-column, as a name or a number from 1."
            )
        time = ",".join(map(str, [taken[2], *taken[10:]])) if timed else None
        self.columns = {"user": taken[0], "item": taken[1], "time": time}
        used = {normalize_name(name) for name in taken if name}
        self.header, self.sample = tables[0].header, tables[0].sample()
        self.rivals = {
            role.name: [n for n in self.header if normalize_name(n) in set(role.usual) - used]
            for role in log_roles(options)[:3]
            if role.chosen is None
        }
        """The other columns whose names would also suit a guessed role."""
        self.log = self._finish(timed=timed)
        self.columns |= {roles[n].name: taken[n] for n in (4, 7, 8, 9) if taken[n]}
        self.columns |= {"title": taken[5]} if self.log.titles else {}

    def read_with(self, role: str, name: str) -> "LogFiles":
        """Read the files again, with the column `name` for `role`."""
        return LogFiles([*self.drops], self._options, self._found | {role: name})

    def _gather(self, path: Path, table: RawTable, *, timed: bool) -> None:
        users, items, orders = self._user_numbers, self._item_numbers, self._order_numbers
        clock_name, has_kinds = normalize_name(table.columns[3] or ""), any(table.columns[8:10])
        for line, row in table.rows:
            user, item, time, clock, quantity, title, history, order, event, status, *parts = row
            if quantity and _NEGATIVE.match(str(quantity)):
                self.drops[path].counts["a return, with a negative quantity"] += 1
                continue
            if has_kinds and (why := self._events.why_dropped(str(event), str(status))):
                self.drops[path].counts[why] += 1
                self._events.dropped += 1
                continue
            if type(user) is not str or type(item) is not str:
                user, item = plain_id(user, self._kept), plain_id(item, self._kept)
            if history and user not in users and plain_id(str(history).strip("[] ")):
                raise UserError(
                    f"{path} is part of a given split: at line {line}, {table.columns[6]!r} holds "
                    "earlier items that have no row. Pass its files as --train and --test. To "
                    f"leave those items out, pass --item-column {table.columns[1]!r}."
                )
            self._lines.append(line)
            self._users.append(users.setdefault(user, len(users)))
            self._items.append(items.setdefault(item, len(items)))
            if table.columns[7]:
                self._orders.append(orders.setdefault(str(order), len(orders)))
            if title:
                self._titles.add(self._items[-1], title)
            if clock is not None and not FINER_THAN_A_DAY.search(str(time)):
                time = _with_clock(time, str(clock), clock_name)
            if timed:
                self._times.add(_joined_date(time, *parts) if parts else time)

    def _finish(self, *, timed: bool) -> Log:
        user_ids, of_users = self._plain_ids(self._user_numbers, self._users)
        item_ids, of_items = self._plain_ids(self._item_numbers, self._items)
        users, items = of_users[self._users], of_items[self._items]
        times, lines = self._times.finish() if timed else None, np.asarray(self._lines)
        faults = {_NO_ID: (users < 0) | (items < 0)}
        if times:
            faults["unreadable time"] = (times[0] == UNREADABLE) & ~faults[_NO_ID]
        self.missing = {"user": int((users < 0).sum()), "item": int((items < 0).sum())}
        self.missing["time"] = int((times[0] == UNREADABLE).sum()) if times else 0
        good, rows = ~np.any(list(faults.values()), axis=0), []
        for number, drops in enumerate(self.drops.values()):
            for reason, faulty in faults.items():
                named = lines[faulty & (self._files == number)]
                drops.fault(reason, *named[:100].tolist(), count=len(named))
            own = (good & (self._files == number)).nonzero()[0]
            if times and _is_newest_first(users[own], times[0][own]):
                own = own[np.argsort(-lines[own], kind="stable")]  # A cell's list keeps its order.
            rows.append(own)
        order = self.kept_rows = np.concatenate(rows)
        self.file_of_row = self._files[order]
        titles = self._titles.by_item(of_items, item_ids)
        return Log(
            user_ids,
            item_ids,
            users[order],
            items[order],
            times and (times[0][order], times[1][order]),
            self._times.are_dates,
            titles,
            self._order_ids()[order] if len(self._orders) == len(lines) else None,
        )

    def _order_ids(self) -> Ints:
        numbers: dict[str | None, int] = {None: -1}
        merged = [numbers.setdefault(plain_id(id), len(numbers) - 1) for id in self._order_numbers]
        return np.array(merged, np.int64)[self._orders]

    def _plain_ids(self, raw: Collection[object], numbers: Sequence[int]) -> tuple[list[str], Ints]:
        """Merge the spellings of each id, and number them anew. A cell without one becomes -1."""
        ids: dict[str, int] = {}
        merged = np.full(len(raw), -1)
        for number, value in enumerate(raw):
            id = plain_id(value, self._kept)
            if id is not None and not id_fault(id):
                merged[number] = ids.setdefault(id, len(ids))
            elif text := str(value or "").strip("\0 \t"):
                row = numbers.index(number)
                path = [*self.drops][self._files[row]]
                if id:
                    raise UserError(
                        f"{path}, line {self._lines[row]} has the id {id[:40]!r}: {id_fault(id)}."
                    )
                self.drops[path].values[_NO_ID] = (
                    f" If {text!r} is an id, pass --keep-ids {text!r}."
                )
        return list(ids), merged

    def check_mostly_read(self) -> None:
        """Refuse a file of mostly faulty rows. Guests' rows, which lack a user, do not count."""
        self._events.check(self.source, kept=len(self._lines))
        for number, (path, drops) in enumerate(self.drops.items()):
            drops.check_mostly_read(path, int((self.file_of_row == number).sum()), ignored=_NO_ID)


def _is_newest_first(users: Ints, times: Ints) -> bool:
    """Tell whether each user's newest rows come first, so that tied rows are reversed too."""
    order = users.argsort(kind="stable")
    steps = np.diff(times[order])[np.diff(users[order]) == 0]
    return bool((steps < 0).sum() > 20 * (steps > 0).sum())


def _joined_date(*cells: object) -> str:
    """Join a year, month and day, and then any hour, minute and second."""
    parts = [(plain_id(cell) or "").zfill(2) for cell in cells]
    day, clock = "-".join([*parts, "01"][:3]), ":".join(parts[3:])
    return f"{day} {clock}{':00' * clock.isdecimal()}"


def _with_clock(day: object, clock: str, name: str) -> object:
    """Combine a date with the cell beside it, if that is a time of day or a whole timestamp."""
    packed = _PACKED_DAY.fullmatch(str(day))
    if name in HOUR_NAMES and clock.strip().isdecimal() and (packed or not str(day).isdecimal()):
        number = int(clock)
        hour, minute = divmod(number, 100) if name in HOUR_NAMES[:2] else (number, 0)
        clock = f"{hour:02}:{minute:02}" if hour < 24 and minute < 60 else ""
    if _TIME_OF_DAY.match(clock):
        return f"{'-'.join(packed.groups()) if packed else day} {clock}"
    return clock if FINER_THAN_A_DAY.search(clock) else day
