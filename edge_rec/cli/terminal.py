"""Results to stdout; progress and messages to stderr."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column
from rich.text import Text

from edge_rec.core.progress import Update

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_BETWEEN_LINES = 10.0


def plain(text: str, style: str = "") -> Text:
    """Users' text as text: neither rich's markup nor the terminal's escapes act in it."""
    return Text(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], text), style)


def error_console() -> Console:
    return Console(stderr=True, highlight=False)


def show(result: dict[str, Any], as_json: bool, view: Callable[[int], RenderableType]) -> None:
    """Print a command's result: the JSON object, or its `view` for the terminal's width."""
    if as_json:
        print(json.dumps(result))
        return
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A title may not fit the locale.
    console = Console(highlight=False)
    console.print(view(console.width))


class Messages(logging.Handler):
    """Shows each message once, however many steps of a study come upon it."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            warns = record.levelno >= logging.WARNING
            text = plain(f"Warning: {message}", "yellow") if warns else plain(message, "dim")
            error_console().print(text, soft_wrap=True)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


def _status(done: float, total: float, unit: str, elapsed: float, note: str) -> str:
    parts = [f"{done:.0f}%" if unit == "%" else f"{done:,.0f}/{total:,.0f} {unit}"]
    if done > 0 and unit != "%":
        rate = done / elapsed
        parts.append(f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s")
    if done >= total:
        parts.append(f"took {_clock(elapsed)}")
    elif done > 0:
        parts.append(f"{_clock(elapsed * (total - done) / done)} left")
    return ", ".join([*parts, note] if note else parts)


@contextmanager
def display(title: str, total: float, unit: str) -> Iterator[Update]:
    """A bar on a terminal, and a plain line now and then elsewhere.

    It draws only inside an update, never from a thread, so it cannot slow a timed request.
    """
    console, began = error_console(), time.monotonic()
    live = console.is_terminal and not console.is_dumb_terminal
    text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    columns = BarColumn(bar_width=None), text
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, expand=True)
    task = bar.add_task("", total=total)
    interval = _SECONDS_BETWEEN_FRAMES if live else _SECONDS_BETWEEN_LINES
    due, latest = began + interval, (0.0, "")

    def status() -> str:
        return _status(latest[0], total, unit, time.monotonic() - began, latest[1])

    def update(done: float, note: str) -> None:
        nonlocal due, latest
        latest = done, note
        if (now := time.monotonic()) >= due and done < total:
            due = now + interval
            if live:
                bar.update(task, completed=done, description=status(), refresh=True)
            else:
                console.print(plain(f"{title}: {status()}"), soft_wrap=True)

    if live:
        console.print(plain(title, "bold"), soft_wrap=True)
        with bar:
            yield update
        console.print(plain(f"  {status()}", "dim"), soft_wrap=True)
    else:
        yield update
        console.print(plain(f"{title}: {status()}"), soft_wrap=True)
