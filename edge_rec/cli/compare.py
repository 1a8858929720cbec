"""edge-rec compare"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import ByteSize, TypeAdapter, ValidationError
from typer import Argument, BadParameter, Exit, Option

from edge_rec.cli.options import Json
from edge_rec.cli.tables import comparison_view
from edge_rec.cli.terminal import show
from edge_rec.evaluate.metrics import PRIMARY
from edge_rec.report.budgets import Budgets

_NOTHING_FITS = 3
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


def _file(what: str) -> Any:
    return Option(metavar="FILE", help=f"Write {what}.", rich_help_panel="Reports")


_time = _amount({"": 1, "ms": 1, "s": 1000}, "a time such as 200ms or 1.5s")
_share = _amount({"": 1, "%": 0.01}, "a share under 1, such as 0.02 or 2%", below=1)


def command(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Run folders. The first is the reference.")
    ],
    max_size: Annotated[float | None, _budget("SIZE", "Of the file, such as 50MB.", _size)] = None,
    max_memory: Annotated[float | None, _budget("SIZE", "Peak, such as 1GB.", _size)] = None,
    max_latency: Annotated[float | None, _budget("TIME", "Warm p95, such as 200ms.", _time)] = None,
    max_loss: Annotated[
        float | None, _budget("SHARE", f"Of the first run's {PRIMARY}, such as 2%.", _share)
    ] = None,
    html: Annotated[Path | None, _file("one offline page, with pictures")] = None,
    markdown: Annotated[Path | None, _file("the table as Markdown")] = None,
    csv: Annotated[Path | None, _file("the table as CSV")] = None,
    latex: Annotated[Path | None, _file("the table as LaTeX")] = None,
    json: Json = False,
) -> None:
    """Set runs side by side, and say which file to ship. Exits with 3 if none fits the budgets."""
    from edge_rec.report.compare import compare
    from edge_rec.report.exports import Form, export

    comparison = compare(runs, Budgets(max_size, max_memory, max_latency, max_loss))
    files: dict[Form, Path | None] = {
        "html": html,
        "markdown": markdown,
        "csv": csv,
        "latex": latex,
    }
    for form, path in files.items():
        if path:
            export(comparison, form, path)
    show(comparison.as_json(), json, partial(comparison_view, comparison))
    if comparison.verdict["fits"] is False:
        raise Exit(_NOTHING_FITS)
