"""Formats users' text, sizes and times for display."""

import re

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escape every control character but the newline, so that none of them acts on a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def amount_of_bytes(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.{1 if size < 10 * scale else 0}f} {unit}"
    return f"{size:g} bytes"


def amount_of_time(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"


def milliseconds(took: float) -> str:
    return f"{took:.{2 if took < 10 else 1 if took < 100 else 0}f}"
