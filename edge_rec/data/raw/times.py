"""Turns a log's times into integers that sort exactly, under one format for the whole column."""

import re
import time
import unicodedata
from array import array
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, lru_cache
from itertools import product

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.data.log import Ints
from edge_rec.data.raw import dates
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.raw.zones import ZoneNames

UNREADABLE = -(2**63)
MAX_DAYS = 50_000

_NUMBER_ROW, _MOMENT_ROW = -1, -2
_EPOCH, _NANO, _YEAR = datetime(1970, 1, 1, tzinfo=UTC), 10**9, 366 * 86400
_NUMBER = re.compile(r"[+-]?\d{1,19}(?:[.,]\d+)?(?:[eE][+-]?\d\d?)?")
_GROUPED = re.compile(r"\d{1,3}([,.' ])\d{3}(?:\1\d{3})+(?:[.,]\d+)?")
_CLOCK_START = re.compile(r"(?<!\d)\d\d?:\d\d")
_CLOCK = re.compile(r"([01]?\d|2[0-4]):([0-5]\d)(?::([0-6]\d)(?:[.,](\d+))?)?(.{0,24}?)( \d{4})?")
_REMEDY = "pass --time-format, in the codes of strptime such as '%d/%m/%Y %H:%M'"


class TimeColumn:
    """Collects a column's values, since only all of them together can tell day from month."""

    def __init__(self, source: object, options: PrepareOptions) -> None:
        self._source, self._order, self._format = source, options.date_order, options.time_format
        self._whole, self._nanos, self._kinds = array("q"), array("i"), array("i")
        self._cut_by_date = options.hold_out not in (None, "item", "order")
        self._zones = ZoneNames(source, options.time_zones)
        self._days: dict[str, int] = {}
        """Maps each distinct text of a day to the number that stands for it in `_kinds`."""
        self._clock, self._hour = lru_cache(2**17)(self._time_of_day), cache(dates.hour_in_utc)
        self.are_dates = True
        """If this is false, the times are numbers such as counters, which sort as they are."""

    def add(self, value: object) -> None:
        text = value if type(value) is str else str(value)
        if text.isdecimal() and len(text) < 19 and not self._format:
            whole, nanos, kind = int(text), 0, _NUMBER_ROW
        else:
            text = text if text.isascii() else unicodedata.normalize("NFKC", text)
            whole, nanos, kind = self._read(text.replace("\0", "").strip())
        self._whole.append(whole)
        self._nanos.append(nanos)
        self._kinds.append(kind)

    def _read(self, text: str) -> tuple[int, int, int]:
        moment = dates.by_format(text, self._format) if self._format else None
        if text[4:5] == "-" and not self._format:
            with suppress(ValueError):
                moment = dates.in_utc(datetime.fromisoformat(text))
        if moment:
            since = moment - _EPOCH
            return 86400 * since.days + since.seconds, 1000 * since.microseconds, _MOMENT_ROW
        text = text if self._format else self._zones.with_offset(text)
        day, seconds, nanos = text, 0, 0
        if start := _CLOCK_START.search(text):
            if clock := self._clock(text[start.start() :]):
                seconds, nanos, year = clock
                day = text[: start.start()].rstrip(" T_,") + year
        elif not self._format and (number := self._number(text)):
            return *number, _NUMBER_ROW
        if len(self._days) > MAX_DAYS:
            raise self._refusal(text, f"are of over {MAX_DAYS:,} days, or in an unknown format")
        return seconds, nanos, self._days.setdefault(day[:64], len(self._days))

    def _time_of_day(self, text: str) -> tuple[int, int, str] | None:
        """Return the seconds after midnight in UTC, the nanoseconds, and any trailing year."""
        if not (clock := _CLOCK.fullmatch(text)) or self._hour.cache_info().currsize > 5000:
            return None
        hour, minute, second, fraction, rest, year = clock.groups("")
        if (start := self._hour(hour, rest) if rest else 3600 * int(hour)) is None:
            return None
        return start + 60 * int(minute) + int(second or 0), int(fraction[:9].ljust(9, "0")), year

    def _number(self, text: str) -> tuple[int, int] | None:
        text = text.replace(grouped[1], "") if (grouped := _GROUPED.fullmatch(text)) else text
        if not _NUMBER.fullmatch(text):
            return None
        number = Decimal(text.replace(",", "."))
        if "E+" in text and number > 10**8 and len(number.as_tuple().digits) < 7:
            raise UserError(
                f"{self._source} has the time {text}, which a spreadsheet has rounded. Export "
                "the column again with all its digits."
            )
        whole = int(number.to_integral_value("ROUND_FLOOR"))
        return (whole, int((number - whole) * _NANO)) if abs(whole) < 2**63 else (UNREADABLE, 0)

    def finish(self) -> tuple[Ints, Ints]:
        """Return two sort keys for each row, the coarser first. A bad time gives UNREADABLE."""
        self._zones.check_unambiguous()
        columns = self._whole, self._nanos, self._kinds
        whole, nanos, kinds = (np.array(column, np.int64) for column in columns)
        if self._days:
            whole = self._with_days(whole, kinds)
        numeric = (kinds == _NUMBER_ROW) & (whole != UNREADABLE)
        # Times from 1973 to 2128, in seconds, milliseconds, microseconds and nanoseconds.
        units = (1, 10**3, 10**6, _NANO)
        bands = {u: numeric & (whole >= u * 10**8) & (whole < 5 * u * _NANO) for u in units}
        strays = numeric & ~np.any(list(bands.values()), axis=0)
        if (whole[~numeric] != UNREADABLE).any():
            whole[strays] = UNREADABLE
        elif strays.sum() > numeric.sum() / 2:
            self._refuse_packed_dates(np.unique(whole[numeric]))
            self.are_dates = False
            return whole, nanos
        whole[strays & (whole < 10**7)] = UNREADABLE  # 0 for "unknown", or a line cut short.
        for unit, band in bands.items():
            nanos[band] = (whole[band] % unit * _NANO + nanos[band]) // unit
            whole[band] //= unit
        return whole, nanos

    def _with_days(self, whole: Ints, kinds: Ints) -> Ints:
        """Add each row's day to its time, in the language and order that fit the most rows."""
        days, rows = list(self._days), (kinds >= 0).nonzero()[0]
        counts = np.bincount(kinds[rows])
        orders = [self._order] if self._order else ["dmy", "mdy", "ymd"]
        readings = []
        for language, order in [] if self._format else product(dates.languages_of(days), orders):
            midnights = (dates.midnight(day, language, order) for day in days)
            reading = np.array([UNREADABLE if m is None else m for m in midnights])
            # Any 31/01/24 can have its year first, unless that puts part of the log in the future.
            future = counts[reading > time.time() + _YEAR].sum() > len(rows) / 100
            readings += [] if future and order == "ymd" != self._order else [reading]
        readings = readings or [np.full(len(days), UNREADABLE)]
        fits = [counts[reading != UNREADABLE].sum() for reading in readings]
        best, *rivals = (r for r, fit in zip(readings, fits, strict=True) if fit == max(fits))

        unread = [n for n in (best == UNREADABLE).nonzero()[0] if re.search(r"\d", days[n])]
        if mixed := [n for n in unread if any(r[n] != UNREADABLE for r in readings)]:
            raise self._refusal(
                days[mixed[0]], "do not agree on one order or language", ordering=True
            )
        if counts[unread].sum() > max(1, len(kinds) / 100):
            raise self._refusal(days[unread[0]], "cannot be read")

        def times(reading: Ints) -> Ints:
            found, midnights = whole.copy(), reading[kinds[rows]]
            found[rows] = np.where(midnights == UNREADABLE, UNREADABLE, midnights + whole[rows])
            return found

        chosen = times(best)
        for rival in (rival for rival in rivals if (rival != best).any()):
            reorders = times(rival).argsort(kind="stable") != chosen.argsort(kind="stable")
            if self._cut_by_date or reorders.any():
                day = days[(rival != best).argmax()]
                raise self._refusal(day, "can be read in two ways", ordering=True)
        return chosen

    def _refuse_packed_dates(self, numbers: Ints) -> None:
        """Refuse dates like 310124 or 31012024, but not a spreadsheet's days (20000 to 60000)."""
        if self._order == "ymd" or not 10100 < numbers[0] <= numbers[-1] < 32 * 10**6:
            return
        texts = [f"{number:0{8 if numbers[-1] > 10**6 else 6}}" for number in numbers[:MAX_DAYS]]
        year, is_serial = (
            "%Y" if len(texts[0]) == 8 else "%y",
            20000 < numbers[0] <= numbers[-1] < 60000,
        )
        for pattern in () if is_serial else (f"%d%m{year}", f"%m%d{year}"):
            days = (dates.by_format(text, pattern) for text in texts)
            if all(day and -70 * _YEAR < day.timestamp() < time.time() + _YEAR for day in days):
                raise UserError(
                    f"The times in {self._source}, such as {texts[0]!r}, look like dates with the "
                    f"year last. Pass --time-format '{pattern}' if they are, or --date-order ymd "
                    "if they sort as numbers."
                )

    def _refusal(self, example: str, fault: str, *, ordering: bool = False) -> UserError:
        order = "pass --date-order dmy, --date-order mdy or --date-order ymd, or " * ordering
        text = f"The times in {self._source}, such as {example!r}, {fault}. To read them, "
        return UserError(f"{text}{order}{_REMEDY}.")
