"""Parses calendar days, under one language and one order of day, month and year."""

import re
from datetime import UTC, datetime
from functools import cache
from typing import Any

_SETTINGS = {"STRICT_PARSING": True, "PARSERS": ["absolute-time"]}
_SAMPLED_FOR_LANGUAGE = 12


@cache
def _parser(locale: str | None, order: str = "dmy") -> Any:
    from dateparser.date import DateDataParser  # Slow to import, and numbers have no use for it.

    settings = _SETTINGS | {"DATE_ORDER": order.upper()}
    return DateDataParser(locales=locale and [locale], settings=settings)


def in_utc(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def languages_of(days: list[str]) -> list[str]:
    worded = [day for day in days if re.search(r"[^\W\d]", day) and len(_numbers(day)) in (2, 3)]
    sample = worded[:: len(worded) // _SAMPLED_FOR_LANGUAGE + 1]
    return sorted({_parser(None).get_date_data(day).locale or "en" for day in sample}) or ["en"]


def midnight(day: str, language: str, order: str) -> int | None:
    """Return a day's start in epoch seconds. It enforces `order`, a mere hint to dateparser."""
    if len(numbers := _numbers(day)) not in (2, 3):
        return None
    if len(numbers[0]) == 4 or (len(numbers) == 2 and len(numbers[1]) == 4):
        order = "ymd" if len(numbers[0]) == 4 else "dmy"
    if not re.search(r"[^\W\d]", day):
        year = "%Y" if any(len(number) == 4 for number in numbers) else "%y"
        pattern = " ".join(f"%{part}" for part in order).replace("%y", year)
        found = by_format(" ".join(numbers), pattern)
        return int(found.timestamp()) if found else None
    # The hour shows whether the text hides a word for the afternoon.
    found = _parser(language, order).get_date_data(f"{day} 1:00").date_obj
    if not found or found.hour != 1:
        return None
    parts = {"d": found.day, "m": found.month, "y": found.year % 100}
    expected = [parts[part] for part in order if len(numbers) == 3 or part != "m"]
    is_in_order = expected == [int(n) % 100 for n in numbers]
    return int(in_utc(found).timestamp()) - 3600 if is_in_order else None


def hour_in_utc(hour: str, rest: str) -> int | None:
    """Return the seconds after midnight in UTC, where `rest` gives AM or PM, the zone, or both."""
    found = _parser("en").get_date_data(f"1 January 1970 {hour}:00 {rest}").date_obj
    seconds = found and int(in_utc(found).timestamp())
    return seconds if found and abs(seconds) < 2 * 86400 else None


def by_format(text: str, pattern: str) -> datetime | None:
    try:
        return in_utc(datetime.strptime(text, pattern))
    except (ValueError, re.error):
        return None


def _numbers(text: str) -> list[str]:
    return re.findall(r"\d+", text)
