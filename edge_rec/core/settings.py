"""TOML files as typed, frozen settings."""

import re
import tomllib
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from edge_rec.core.errors import UserError, did_you_mean
from edge_rec.core.reading import check_version, read_text

FORMAT_VERSION = 1
_SPACED_KEY = re.compile(r"^[\w \xa0]+=[ \xa0]*", re.MULTILINE)


def _with_plain_spaces(key: re.Match[str]) -> str:
    """Text that was copied from a web page has no-break spaces, which TOML refuses."""
    return key[0].replace("\xa0", " ")


class Settings(BaseModel):
    """A table of a TOML file. An unknown key is an error, since it is usually a typing slip."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            table = tomllib.loads(_SPACED_KEY.sub(_with_plain_spaces, read_text(path)))
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{path} is not valid TOML: {error}.") from error
        check_version(table.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            faults = [_explain(dict(fault), cls) for fault in error.errors()]
            raise UserError("\n".join(f"{path}: {fault}" for fault in faults[:5])) from error


def _explain(fault: dict[str, Any], root: type[Settings]) -> str:
    place = fault["loc"]
    key = ".".join(str(part + 1) if isinstance(part, int) else part for part in place)
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"unknown key {key!r}.{did_you_mean(place[-1].lower(), _keys(root))}"
    if fault["type"] == "missing":
        return f"the key {key!r} is missing."
    message = fault["msg"].removeprefix("Value error, ")
    return f"{key}: {message} (found {fault['input']!r})." if key else f"{message}."


def _keys(annotation: Any) -> set[str]:
    """Every key that may stand in a table of this type, or in one inside it."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        fields = annotation.model_fields
        return set(fields).union(*(_keys(field.annotation) for field in fields.values()))
    if is_dataclass(annotation):
        return set(annotation.__dataclass_fields__)
    return set().union(*map(_keys, get_args(annotation)))
