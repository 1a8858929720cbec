"""The flags that say what a file to ship may cost."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import ByteSize, TypeAdapter, ValidationError
from typer import BadParameter, Option

NOTHING_FITS = 3
"""The exit status."""
_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)"


class _Size(ByteSize):
    """pydantic's own pattern reads only the start of a text, and so takes 1,5GB for 1 byte."""

    byte_string_pattern = rf"(?i)^\s*{_NUMBER}\s*([a-z]+)?\s*$"
    byte_string_re = re.compile(byte_string_pattern)


def _size(text: str) -> float:
    try:
        return TypeAdapter(_Size).validate_python(text)
    except ValidationError:
        raise BadParameter(f"{text!r} is not a size such as 500MB or 1.5GiB.") from None


def _amount(units: dict[str, float], example: str, below: float = 1e30) -> Callable[[str], float]:
    def parse(text: str) -> float:
        parts = re.fullmatch(rf"\s*{_NUMBER}\s*(\S*)\s*", text.lower())
        if not parts or parts[2] not in units or float(parts[1]) * units[parts[2]] >= below:
            raise BadParameter(f"{text!r} is not {example}.")
        return float(parts[1]) * units[parts[2]]

    return parse


def _budget(metavar: str, help: str, parser: Callable[[str], float]) -> Any:
    return Option(metavar=metavar, help=help, parser=parser, rich_help_panel="Budgets")


_time = _amount({"": 1, "ms": 1, "s": 1000}, "a time such as 200ms or 1.5s")
_share = _amount({"": 1, "%": 0.01}, "a share under 1, such as 0.02 or 2%", below=1)


MaxSize = Annotated[float | None, _budget("SIZE", "Of the file, such as 50MB.", _size)]
MaxMemory = Annotated[float | None, _budget("SIZE", "Peak, such as 1GB.", _size)]
MaxLatency = Annotated[float | None, _budget("TIME", "Warm p95, such as 200ms.", _time)]
MaxLoss = Annotated[
    float | None, _budget("SHARE", "Of the first row's quality, such as 2%.", _share)
]
