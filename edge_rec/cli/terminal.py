"""Prints results to stdout, and progress and messages to stderr."""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import NoReturn

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from edge_rec.core.progress import Update
from edge_rec.core.text import printable

_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_BETWEEN_LINES = 10.0

ABOVE_BAR: ContextVar[RenderableType | None] = ContextVar("above_bar", default=None)
"""What stands above the progress bar on a terminal, such as a study's table so far."""

_SCREEN: ContextVar[Console | None] = ContextVar("screen", default=None)
"""The console of the bar being drawn. A message printed through it lands above the bar."""


def plain(text: str, style: str = "") -> Text:
    """Return text in which neither rich's markup nor the terminal's escapes have any effect."""
    return Text(printable(text), style)


def error_console() -> Console:
    return _SCREEN.get() or Console(stderr=True, highlight=False)


def show(
    result: Mapping[str, object], as_json: bool, view: Callable[[int], RenderableType]
) -> None:
    """Print a command's result: the JSON object, or its `view` for the terminal's width."""
    if as_json:
        print(json.dumps(result))
        return
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A title may not fit the locale.
    console = Console(highlight=False)
    console.print(view(console.width))


def exit_at_once(cause: str) -> NoReturn:
    """Print an error and end the process, for `on_abort`, which cannot raise an exception."""
    error_console().print(plain(f"Error: {cause}", "red"), soft_wrap=True)
    os._exit(2)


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


def bar(title: str, done: float, total: float, status: str) -> RenderableType:
    line = Table.grid(padding=(0, 1), expand=True)
    line.add_column(ratio=1)
    line.add_column(no_wrap=True)
    line.add_row(ProgressBar(total, done), plain(status))
    return Group(plain(title, "bold"), line)


@contextmanager
def display(title: str, total: float, unit: str) -> Iterator[Update]:
    """Show a task's progress: as a bar on a terminal, and elsewhere as an occasional line.

    It draws only inside an update, never from a thread, so it cannot slow a timed request.
    """
    console, began = error_console(), time.monotonic()
    live = console.is_terminal and not console.is_dumb_terminal
    interval = _SECONDS_BETWEEN_FRAMES if live else _SECONDS_BETWEEN_LINES
    due, latest = began + interval, (0.0, "")

    def status() -> str:
        return _status(latest[0], total, unit, time.monotonic() - began, latest[1])

    def frame() -> RenderableType:
        return Group(*filter(None, [ABOVE_BAR.get()]), bar(title, latest[0], total, status()))

    def line() -> None:
        console.print(plain(f"{title}: {status()}", "dim"), soft_wrap=True)

    screen = Live(console=console, auto_refresh=False, transient=True, get_renderable=frame)

    def update(done: float, note: str) -> None:
        nonlocal due, latest
        latest = done, note
        if (now := time.monotonic()) >= due and done < total:
            due = now + interval
            (screen.refresh if live else line)()

    with ExitStack() as drawing:
        if live:
            drawing.callback(_SCREEN.reset, _SCREEN.set(console))
            drawing.enter_context(screen).refresh()
        yield update
    line()
