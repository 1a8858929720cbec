"""Reads a log, and checks by their values the columns that their names chose."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.data.log import Ints, Log
from edge_rec.data.raw.columns import ID_NAME, normalize_name
from edge_rec.data.raw.events import is_negative
from edge_rec.data.raw.ids import look_alikes
from edge_rec.data.raw.log import FINER_THAN_A_DAY, LogFiles
from edge_rec.data.raw.options import PrepareOptions

logger = logging.getLogger(__name__)

_A_DATE = re.compile(
    r"\s*(\d{1,4}([-/.])\d\d?\2\d\d?|\d{1,4}[-/. ][^\W\d]{3,9}[-/. ]\d\d(?!\d)|"
    r"(19|20)\d\d[01]\d[0-3]\d(T?\d{4,6})?\s*$|([89]|1\d)\d{8}(\d{3}){0,3}(\.\d+)?\s*$|"
    r"(?![\d.,]+$)(?=.{,60}$)(?=.*(?<!\d)(19|20)\d\d(?!\d)).*(?<!\d)\d\d?(?!\d))"
)
"""Matches 31.1.24, 5 May 24, 20240131, epoch times, and a short text with a year and a day."""
_A_NUMBER = re.compile(r"\s*\d+(\.0)?\s*$")
_A_YEAR_OR_SERIAL_DAY = re.compile(r"\s*((199|20[0-3])\d(\.0)?|4\d{4}(\.\d+)?)\s*$")
_YEAR_NAME = re.compile(r"year|yyyy|yr|jahr|ann[eé]e|año|^y$")
_AFTER_YEAR = (
    *("month mon mo mm m monat mois mes", "dayofmonth day dy dd d date tag jour dia día"),
    *("hourofday hour hr hh h time", "minute min", "second sec"),
)
_COUNTER_NAME = re.compile(
    r"(^|[\W_]|order|(?<=[a-z])(?=[A-Z]))(?<!of_)(?i:order|number|num|n[or]|seq(uence)?|index|idx|"
    r"step|pos(ition)?|rank|ordinal|day|week|month|year|period|date|t)\W*$|^(?i:nth|seq)"
)
_ATTRIBUTE_NAME = re.compile(r"(user|customer|account|member|subscription|product).*(status|type)")
_NO_REPEATS = "its values hardly repeat"
_MAX_KINDS = 12
_AGREEMENT = 0.98
_DAY_IN_ANY_ZONE = (-14 * 3600, 38 * 3600)
"""A moment lies this many seconds after the start of its date, as some zone writes that."""


def read_log(paths: Sequence[Path], options: PrepareOptions) -> LogFiles:
    """Read a log. If a guessed column cannot be right or has a better rival, read it again."""
    files = _with_best_ids(_with_best_ids(LogFiles(paths, options), "user"), "item")
    if options.time_column is None:
        files = _with_finest_times(files) if _has_dates(files.log) else _with_other_times(files)
    if options.event_column is None:
        _refuse_unnamed_events(files)
    files.check_mostly_read()
    for role, ids in (("user", files.log.user_ids), ("item", files.log.item_ids)):
        if pairs := look_alikes(ids):
            logger.warning(
                "%r and %r are read as two %ss, as are %d more such pairs. If they are one, "
                "spell them alike.",
                *(*pairs[0], role, len(pairs) - 1),
            )
    return files


def _distinct(*keys: Ints) -> int:
    order = np.lexsort(keys)
    return int(np.any([np.diff(key[order]) != 0 for key in keys], axis=0).sum()) + bool(len(order))


def _ids(log: Log, role: str) -> Ints:
    return log.users if role == "user" else log.items


def _id_fault(log: Log, role: str) -> str | None:
    """Return the reason why the column cannot hold the users or the items, if there is one."""
    small = [int(id) if id.isdecimal() and len(id) < 4 else -1 for id in log.item_ids]
    numbers, distinct = np.array(small, int)[log.items], _distinct(_ids(log, role))
    counts_up = (numbers == 1) | (np.diff(numbers, prepend=0) == 1)
    if distinct < 2:
        return "it has one value at most"
    if role == "item" and (numbers == 1).any() and counts_up.mean() > 0.8:
        return "it counts the lines of each order"
    return _NO_REPEATS if distinct > 0.9 * len(log.users) else None


def _with_best_ids(files: LogFiles, role: str) -> LogFiles:
    fault = _id_fault(files.log, role) if files.rivals.get(role) else None
    for name in files.rivals.get(role, ()) if fault or files.missing[role] else ():
        with suppress(UserError):  # The column holds something else.
            rival = files.read_with(role, name)
            is_sounder = _id_fault(rival.log, role) in {None, _NO_REPEATS} - {fault}
            if is_sounder if fault else _is_fuller(rival, files, role):
                logger.warning(
                    "%r is not the %s, since %s. If it is, pass --%s-column.",
                    *(files.columns[role], role, fault or f"{name!r} is in more rows", role),
                )
                return rival
    return files


def _is_fuller(rival: LogFiles, files: LogFiles, role: str) -> bool:
    """Tell whether the rival names the same users or items, and does so in more rows."""
    _, here, there = np.intersect1d(files.kept_rows, rival.kept_rows, return_indices=True)
    old, new = _ids(files.log, role)[here], _ids(rival.log, role)[there]
    # One name, such as "guest", may stand in all the rows that lack an id.
    added = np.bincount(np.delete(_ids(rival.log, role), there), minlength=1)
    return bool(
        rival.missing[role] < files.missing[role]
        and len(here) >= _AGREEMENT * len(files.kept_rows) > 0
        and min(_distinct(old), _distinct(new)) >= _AGREEMENT * _distinct(old, new)
        and added.max() <= max(added.sum() / 2, np.bincount(new).max())
    )


def _columns_like(pattern: re.Pattern[str], files: LogFiles) -> list[str]:
    """Return the columns without a role whose values nearly all match."""
    taken = [files.columns.get(role) for role in ("user", "item", "time", "title")]
    return [
        name
        for name, cells in files.sample.items()
        if name.strip() not in taken
        and sum(map(bool, map(pattern.match, cells))) > 0.9 * len(cells)
    ]


def _dated_columns(files: LogFiles, pattern: re.Pattern[str] = _A_DATE) -> list[str]:
    names = {name: normalize_name(name) for name in _columns_like(pattern, files)}
    return [
        n for n in names if not ID_NAME.search(names[n]) or re.search("date|time|paid", names[n])
    ]


def _times_vary(log: Log) -> bool:
    """Tell whether there are times that change within a user and an item, unlike a birthday."""
    if not log.times or not len(times := log.times[0]):
        return False
    return not any(
        _distinct(ids, times) == _distinct(ids) <= len(ids) / 2 for ids in (log.users, log.items)
    )


def _has_dates(log: Log) -> bool:
    """Tell whether the times are dates, also as 20240131 or a spreadsheet's count of days."""
    return bool(log.times and _times_vary(log) and log.times[0].max() > 20_000)


def _with_finest_times(files: LogFiles) -> LogFiles:
    """Prefer a column that dates the same events more finely, or more of them."""
    log, missing = files.log, files.missing["time"]
    assert log.times
    for name in _dated_columns(files):
        is_fine = FINER_THAN_A_DAY.search("\n".join(files.sample[name]))
        if missing or (is_fine and _distinct(log.users, *log.times) < len(log.users)):
            with suppress(UserError):  # The column holds something else.
                if _has_better_times(rival := files.read_with("time", name), files):
                    return rival
    return files


def _has_better_times(rival: LogFiles, files: LogFiles) -> bool:
    _, here, there = np.intersect1d(files.kept_rows, rival.kept_rows, return_indices=True)
    if not (files.log.times and rival.log.times and rival.log.are_dates and len(here)):
        return False
    old, new = [key[here] for key in files.log.times], [key[there] for key in rival.log.times]
    lag = new[0] - old[0] if (old[0] % 86400 == 0).all() else old[0] - new[0]
    same_day = (lag >= _DAY_IN_ANY_ZONE[0]) & (lag < _DAY_IN_ANY_ZONE[1])
    same_day |= not files.log.are_dates
    same_order = old[0][np.lexsort((old[0], new[0]))] == np.sort(old[0])
    added = files.missing["time"] - rival.missing["time"]
    is_better = added > 0 or (added == 0 and _distinct(*new) > _distinct(*old))
    return is_better and min(same_day.mean(), same_order.mean()) >= _AGREEMENT


def _date_part_columns(header: Sequence[str]) -> Iterator[list[str]]:
    """Yield each set of columns such as order_year, order_month, order_day and order_hour."""
    names = {normalize_name(name): name.strip() for name in header}
    for year in filter(_YEAR_NAME.search, names):
        options = ([_YEAR_NAME.sub(word, year) for word in words.split()] for words in _AFTER_YEAR)
        parts = (next((names[name] for name in own if name in names), "") for own in options)
        if len(found := [names[year], *takewhile(bool, parts)]) >= 3:
            yield found


def _with_other_times(files: LogFiles) -> LogFiles:
    """Take the one column or set of columns that holds times, whatever its name."""
    parts, usual = [*_date_part_columns(files.header)], files.rivals["time"]
    names = [*_dated_columns(files), *map(",".join, parts)]
    readings = {name: files.read_with("time", name) for name in names}
    if (named := files.columns["time"]) and not any(named in own for own in parts):
        readings[named] = files
    fitting = [name for name, read in readings.items() if _times_vary(read.log)]
    fitting = [name for name in fitting if name in usual][:1] or fitting
    if len(fitting) == 1:
        return readings[fitting[0]]
    numbers, order = _columns_like(_A_NUMBER, files), files.columns.get("order")
    counters = {name: None for name in numbers if _COUNTER_NAME.search(name) or name == order}
    counters |= dict.fromkeys(_dated_columns(files, _A_YEAR_OR_SERIAL_DAY))
    if fitting := fitting or [n for n in counters if _reorders(files.read_with("time", n), files)]:
        raise UserError(
            f"Cannot tell whether {' or '.join(map(repr, fitting))} orders the rows of "
            f"{files.source}. Pass --time-column with one column, with several such as "
            "year,month,day, or with none for the file's order."
        )
    return files


def _reorders(rival: LogFiles, files: LogFiles) -> bool:
    old, new = (read.kept_rows[read.log.in_time_order()] for read in (files, rival))
    return _times_vary(rival.log) and not np.array_equal(old, new)


def _refuse_unnamed_events(files: LogFiles) -> None:
    for name, cells in files.sample.items():
        is_known = name.strip() in files.columns.values() or _ATTRIBUTE_NAME.search(name.lower())
        kinds = sorted(set(cells))
        is_flag = len(kinds) == 2 and is_negative(normalize_name(name).removeprefix("is"))
        if not is_known and len(kinds) <= _MAX_KINDS and (is_flag or any(map(is_negative, kinds))):
            raise UserError(
                f"The column {name!r} of {files.source} has the values {kinds}. If they mark "
                f"removals or returns, pass --event-column {name!r}, and as --events the values to "
                "keep. Otherwise pass --event-column none."
            )
