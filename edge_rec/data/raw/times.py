"""A log's times, in any usual spelling, as whole numbers that sort exactly."""

import re
import unicodedata
from array import array
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from edge_rec.core.errors import UserError
from edge_rec.data.raw.options import DateOrder

Ints = NDArray[np.int64]

UNREADABLE = -(2**63)
_EPOCH, _DAY, _NANO = datetime(1970, 1, 1, tzinfo=UTC), 86400, 10**9
_NUMBER = re.compile(r"[+-]?\d{1,19}(?:[.,]\d+)?(?:[eE][+-]?\d\d?)?")
_GROUPED = re.compile(r"\d{1,3}([,.' ])\d{3}(?:\1\d{3})+(?:[.,]\d+)?")
_CLOCK = re.compile(
    r"[ T_,]*(?:at )?(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?([AP]M)?"
    r" ?(Z|UTC|GMT|[ECMP][SD]T|CES?T)? ?(?:([+-])(\d\d):?(\d\d)?)?$",
    re.IGNORECASE,
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/. ](\d\d?)[-/. ](\d\d?)")
_YEAR_LAST = re.compile(r"(\d\d?)[-/. ](\d\d?)(?:[-/. ]|, )(\d{4}|\d\d)")
_ZONES = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONES |= {"CET": 1, "CEST": 2}
_YEAR_AFTER_CLOCK = re.compile(r"(.*?) (\d\d:\d\d:\d\d.*) (\d{4})")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


def _full_year(year: str) -> int:
    return int(year) + (0 if len(year) == 4 else 2000 if int(year) < 69 else 1900)


def _midnight(year: str, month: str | int, day: str) -> int:
    try:
        return (date(_full_year(year), int(month), int(day)) - _EPOCH.date()).days * _DAY
    except ValueError:
        return UNREADABLE


@lru_cache(maxsize=65536)
def _day(text: str) -> tuple[int, int]:
    """A date's midnight in seconds, read with the day first and with the month first."""
    if parts := _YEAR_LAST.fullmatch(text):
        return _midnight(parts[3], parts[2], parts[1]), _midnight(parts[3], parts[1], parts[2])
    found = UNREADABLE
    months = [
        _MONTHS.index(w[:3]) + 1 for w in re.findall("[a-z]+", text.lower()) if w[:3] in _MONTHS
    ]
    if parts := _YEAR_FIRST.fullmatch(text):
        found = _midnight(*parts.groups())
    elif len(months) == 1 and len(numbers := re.findall(r"\d{1,4}", text)) == 2:
        day, year = sorted(numbers, key=lambda number: len(number) > 2)
        found = _midnight(year, months[0], day)
    return found, found


def _time_of_day(clock: re.Match[str]) -> tuple[int, int] | None:
    """Seconds after midnight in UTC, and nanoseconds."""
    hour, minute, second, fraction, half, zone, sign, zone_hours, zone_minutes = clock.groups("")
    if int(hour) > (12 if half else 24) or int(minute) > 59 or int(second or 0) > 60:
        return None
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    ahead = int(f"{sign}1") * (3600 * int(zone_hours or 0) + 60 * int(zone_minutes or 0))
    ahead += 3600 * _ZONES.get(zone.upper(), 0)
    return 3600 * hours + 60 * int(minute) + int(second or 0) - ahead, int(
        fraction[:9].ljust(9, "0")
    )


@lru_cache(maxsize=2**17)
def _clock(text: str) -> tuple[int, int] | None:
    found = _CLOCK.match(text)
    return _time_of_day(found) if found else None if text else (0, 0)


class TimeColumn:
    """Takes a column's values one by one. Only all of them can tell the day from the month."""

    def __init__(self, source: object, order: DateOrder | None) -> None:
        self._source, self._asked = source, order
        self._short_years: set[tuple[str, str]] = set()
        """The first and the last number of each date with no four-digit year."""
        self._whole, self._nanos = array("q"), array("q")
        self._dated = array("q")
        """The rows that were dates, not numbers."""
        self._month_first = array("q")
        """Pairs of a row and its other reading."""
        self._example = ""
        self._days: dict[str, tuple[int, int]] = {}

    def add(self, value: object) -> None:
        if type(value) is str and value.isdecimal() and len(value) < 19:
            whole, nanos = int(value), 0
        elif type(value) is int and abs(value) < 2**63:
            whole, nanos = value, 0
        elif type(value) is str and (known := self._from_parts(value)):
            whole, nanos = known
        else:
            text = str(value).replace("\0", "").strip()
            whole, nanos = self._read(
                text if text.isascii() else unicodedata.normalize("NFKC", text)
            )
        self._whole.append(whole)
        self._nanos.append(nanos)

    def _from_parts(self, text: str) -> tuple[int, int] | None:
        """A short cut for "DAY CLOCK": a long log has few of either, so each is parsed once."""
        day, _, clock = text.partition(" ")
        if (days := self._days.get(day)) is None or (time := _clock(clock)) is None:
            return None
        return self._dated_row(text, days, time)

    def _read(self, text: str) -> tuple[int, int]:
        if text[4:5] == "-":
            try:
                moment = datetime.fromisoformat(text)
            except ValueError:
                return self._date(text)
            self._dated.append(len(self._whole))
            since = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH
            return since // timedelta(seconds=1), 1000 * since.microseconds
        if grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        return self._number(text) if _NUMBER.fullmatch(text) else self._date(text)

    def _number(self, text: str) -> tuple[int, int]:
        number = Decimal(text.replace(",", "."))
        if "E+" in text and number > 10**8 and len(number.as_tuple().digits) < 7:
            raise UserError(
                f"{self._source} has the time {text}, which a spreadsheet has rounded. Export "
                "the column again with all its digits."
            )
        whole = int(number.to_integral_value("ROUND_FLOOR"))
        return (whole, int((number - whole) * _NANO)) if abs(whole) < 2**63 else (UNREADABLE, 0)

    def _date(self, text: str) -> tuple[int, int]:
        if len(text) > 64:
            return UNREADABLE, 0
        if text[:1].isalpha() and (parts := _YEAR_AFTER_CLOCK.fullmatch(text)):
            text = f"{parts[1]} {parts[3]} {parts[2]}"
        clock = _CLOCK.search(text)
        if (time := _time_of_day(clock) if clock else (0, 0)) is None:
            return UNREADABLE, 0
        written = text[: clock.start()] if clock else text
        if len(written) <= 8 and (parts := _YEAR_LAST.fullmatch(written)) and len(parts[3]) == 2:
            self._short_years.add((parts[1], parts[3]))
            if self._asked == "ymd":
                written = f"{_full_year(parts[1])}/{parts[2]}/{parts[3]}"
        days = _day(written)
        if max(days) == UNREADABLE:
            return UNREADABLE, 0
        self._days[text[: clock.start()] if clock else text] = days
        return self._dated_row(text, days, time)

    def _dated_row(
        self, text: str, days: tuple[int, int], time: tuple[int, int]
    ) -> tuple[int, int]:
        (day_first, month_first), row = days, len(self._whole)
        self._dated.append(row)
        if day_first != month_first:
            other = month_first if month_first == UNREADABLE else month_first + time[0]
            self._month_first.extend((row, other))
            self._example = self._example or text
        return day_first if day_first == UNREADABLE else day_first + time[0], time[1]

    def finish(self) -> tuple[Ints, Ints]:
        """Two sort keys for each row, the coarser first. It is UNREADABLE where the time was."""
        whole, nanos = np.array(self._whole, np.int64), np.array(self._nanos, np.int64)
        rows, month_first = np.array(self._month_first, np.int64).reshape(-1, 2).T
        if len(rows) and (self._asked or self._order(whole[rows], month_first)) == "mdy":
            whole[rows] = month_first
        numeric = whole != UNREADABLE
        numeric[np.array(self._dated, np.int64)] = False
        # Times from 1973 to 2128, in seconds, milliseconds, microseconds and nanoseconds.
        bands = {
            u: numeric & (whole >= u * 10**8) & (whole < 5 * u * _NANO)
            for u in (1, 10**3, 10**6, _NANO)
        }
        strays = numeric & ~np.any(list(bands.values()), axis=0)
        if self._dated:
            whole[strays] = UNREADABLE
        elif strays.sum() > numeric.sum() / 2:
            self._refuse_packed_dates(whole[numeric])
            return whole, nanos  # Counters or a spreadsheet's day numbers: they sort as they are.
        whole[strays & (whole < 10**7)] = UNREADABLE  # 0 for "unknown", or a line cut short.
        for unit, band in bands.items():
            nanos[band] = (whole[band] % unit * _NANO + nanos[band]) // unit
            whole[band] //= unit
        return whole, nanos

    def _refuse_packed_dates(self, numbers: Ints) -> None:
        years = numbers % 10**4
        if ((numbers > 10**6) & (numbers < 32 * 10**6) & (years > 1900) & (years < 2100)).all():
            raise UserError(
                f"The times in {self._source}, such as {numbers[0]:08}, look like dates with the "
                "year last, which do not sort as numbers. Export them as 2024-01-31."
            )

    def _order(self, day_first: Ints, month_first: Ints) -> DateOrder:
        possible = [UNREADABLE not in readings for readings in (day_first, month_first)]
        firsts, lasts = ({pair[end] for pair in self._short_years} for end in (0, 1))
        if possible == [True, False] and len(lasts) > len(firsts):  # More years than days?
            raise UserError(
                f"The dates in {self._source}, such as {self._example!r}, could have the day or "
                "the year first. Pass --date-order dmy or --date-order ymd."
            )
        if possible[0] != possible[1]:
            return "dmy" if possible[0] else "mdy"
        fault = "could have either" if possible[0] else "do not agree on whether they have"
        raise UserError(
            f"The dates in {self._source}, such as {self._example!r}, {fault} the day or the "
            "month first. Pass --date-order dmy or --date-order mdy."
        )
