"""How many threads a request should have, by the model's size and the machine's load.

ggml's threads wait for each other after every operation. So one that shares its core with another
program holds up all the rest, and fewer threads are then faster.
"""

import math
import time

import psutil

from edge_rec.core.machine import usable_cores

_WEIGHTS_A_THREAD = 3 * 10**6
"""A thread is worth its waiting from about this many products in a pass of the model."""
_SECONDS_BETWEEN_LOOKS = 0.25
_TOLERATED = 0.3
"""Other programs may use this share of a core before a thread makes way."""


def worthwhile_threads(products: float) -> int:
    return max(1, int(products / _WEIGHTS_A_THREAD))


class IdleCores:
    """Counts the process's cores that other programs have lately left alone."""

    def __init__(self) -> None:
        self._cores = usable_cores()
        self._count, self._before = len(self._cores), self._reading()

    def count(self) -> int:
        if time.monotonic() - self._before[0] >= _SECONDS_BETWEEN_LOOKS:
            before, self._before = self._before, self._reading()
            busy = (self._before[1] - before[1]) / (self._before[0] - before[0])
            self._count = max(1, len(self._cores) - max(0, math.ceil(busy - _TOLERATED)))
        return self._count

    def _reading(self) -> tuple[float, float]:
        """Return the time, and the seconds for which other programs have run on these cores."""
        times = (t for n, t in enumerate(psutil.cpu_times(percpu=True)) if n in self._cores)
        busy = sum(t.user + t.nice + t.system for t in times)
        return time.monotonic(), busy - time.process_time()
