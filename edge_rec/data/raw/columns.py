"""Finds the columns that matter, by their usual names or by the user's choice."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from operator import eq

from edge_rec.core.errors import UserError, did_you_mean

ID_NAME = re.compile(r"^id(?!l)|(id|no|nr|number|code|key|sku|asin|isbn\d*|ean|upc|phone)$")
"""Finds the normalized names of columns of ids."""


class MissingColumnError(UserError):
    """No column has a usual name of a required role."""


@dataclass(frozen=True)
class Role:
    """A role says what a column is for, and how to find it."""

    name: str
    usual: tuple[str, ...]
    """The column's usual names, as `normalize_name` writes them. An earlier one wins."""
    chosen: str | int | None = None
    required: bool = False

    @property
    def flag(self) -> str:
        return f"--{self.name}-column"

    @property
    def number(self) -> int | None:
        """Return the index, from 0, of a column that the user gave by number."""
        return int(self.chosen or 0) - 1 if str(self.chosen).isdecimal() else None


def normalize_name(name: str) -> str:
    """Reduce a column's name to letters and digits, without a bracketed unit or RecBole's type."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"\(.*\)|\[.*\]|:(token|float)(_seq)?\s*$|[\W_]", "", folded)


def column_index(role: Role, header: Sequence[str]) -> int | None:
    if role.number is not None:
        return role.number if 0 <= role.number < len(header) else None
    if role.chosen in header:
        return header.index(role.chosen)
    names = [normalize_name(name) for name in header]
    wanted = role.usual if role.chosen is None else (normalize_name(str(role.chosen)),)
    return next((names.index(name) for name in wanted if name in names), None)


def is_header(roles: Sequence[Role], row: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Tell whether a row has every required column, and names a column instead of holding data."""
    found = [role for role in roles if column_index(role, row) is not None]
    named = [role for role in found if role.number is None]
    if not named or any(role.required and role not in found for role in roles):
        return False
    if any(role.required or role.chosen is not None for role in named):
        return True
    # A cell such as "order" or "Time" may be a value. Values are numbers, or they recur.
    recurs = any(any(map(eq, filter(None, row), filter(None, r))) for r in below if r != row)
    return not recurs and not any(cell.strip()[:1].isdecimal() for cell in row)


def find_roles(roles: Sequence[Role], header: Sequence[str], source: object) -> list[int | None]:
    """Return each role's column index. Refuse a header that lacks a required or chosen one."""
    places = [column_index(role, header) for role in roles]
    taken = {place for role, place in zip(roles, places, strict=True) if role.chosen is not None}
    for number, role in enumerate(roles):  # A column that is only a guess goes to one role.
        if role.chosen is None and places[number] in taken:
            places[number] = None
        taken.add(places[number])
    lacking = [role for role, place in zip(roles, places, strict=True) if place is None]
    shown = ", ".join(repr(name[:40]) for name in header[:20])
    for role in lacking:
        if role.chosen is not None:
            raise UserError(
                f"{source} has no column {role.chosen!r} for {role.flag}."
                f"{did_you_mean(str(role.chosen), header)} It has {shown}, numbered from 1."
            )
    if required := [role for role in lacking if role.required]:
        raise MissingColumnError(
            f"Cannot tell which column of {source} holds the "
            f"{' and which the '.join(role.name for role in required)}. It starts with {shown}.\n"
            f"Pass {' and '.join(role.flag for role in required)}, as a name or a number from 1."
        )
    if len(set(found := [place for place in places if place is not None])) < len(found):
        raise UserError(f"One column of {source} is given for two purposes. It has {shown}.")
    return places
