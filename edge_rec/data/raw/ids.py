"""Normalizes ids as exports write them."""

import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal

_MISSING = {"", "nan", "null", "none", "n/a", "na", "#n/a", "#ref!", "#value!", "#div/0!", "\\n"}
# pandas writes 12.0 for 12 once a column has a gap.
_WHOLE = re.compile(r"(\d+)\.0")
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d\d")


def plain_id(value: object, kept: Collection[str] = ()) -> str | None:
    """Return an id as text with its leading zeros, or None for a missing value not in `kept`."""
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        return None
    text = unicodedata.normalize("NFC", str(value).replace("\0", "").strip())
    if text.lower() in _MISSING and text not in kept:
        return None
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text.encode(errors="replace").decode()


def id_fault(id: str) -> str | None:
    """Return the reason why a file with this id cannot be trusted, if there is one."""
    if _ROUNDED.fullmatch(id):
        return "a spreadsheet has rounded it. Export the column again as text"
    return "a stray quotation mark has joined several lines" if "\n" in id else None


def look_alikes(ids: Collection[str]) -> list[tuple[str, str]]:
    """Return the pairs of ids that differ only in letter case, width or a final full stop."""
    first: dict[str, str] = {}
    folded = ((id, unicodedata.normalize("NFKC", id).casefold().rstrip(".")) for id in ids)
    return [(first[key], id) for id, key in folded if first.setdefault(key, id) != id]


def listed_ids(option: str | int | None) -> set[str]:
    return set() if option is None else {id.strip() for id in str(option).split(",")} - {""}
