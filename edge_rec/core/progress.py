"""How long jobs tell of their progress, without knowing who listens.

Messages and warnings go through `logging`; this is only for work that can be counted.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Update = Callable[[float, str], None]
"""Takes how much is done so far, and a short note such as the running metric."""

Display = Callable[[str, float, str], AbstractContextManager[Update]]


@contextmanager
def _silent(title: str, total: float, unit: str) -> Iterator[Update]:
    yield lambda done, note: None


_display: ContextVar[Display] = ContextVar("display", default=_silent)


_advance: ContextVar[Callable[[float], None]] = ContextVar("advance", default=lambda share: None)


@contextmanager
def task(title: str, total: float, unit: str, *, each_pass: float = 0) -> Iterator[Update]:
    """Open a task of `total` units on the current display.

    A unit can take minutes. If it is made of passes that call `advance`, each counts as `each_pass`
    of a unit, so that the task moves from its first seconds.
    """
    with _display.get()(title, total, unit) as show:
        shown = most = 0.0

        def update(done: float, note: str) -> None:
            nonlocal shown, most
            shown, most = max(done, shown) if each_pass else done, done + 0.99 * max(each_pass, 1)
            show(shown, note)

        def advance(share: float) -> None:
            nonlocal shown
            shown = max(shown, min(shown + share * each_pass, most or 0.99 * max(each_pass, 1)))
            if each_pass:
                show(shown, "")

        token = _advance.set(advance)
        try:
            yield update
        finally:
            _advance.reset(token)


def advance(share: float) -> None:
    """Tell the innermost task that this share of a pass has been done."""
    _advance.get()(share)


@contextmanager
def shown_on(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
