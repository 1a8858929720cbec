"""Record what else went on while requests were timed: heat, power, swapping, paging and drift."""

import math
import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import psutil

from edge_rec.core.sensors import SINCE_BOOT, THROTTLED, UNDER_VOLTAGE, Reading, read_sensors
from edge_rec.evaluation.runs.records import Conditions
from edge_rec.evaluation.workers.process import Usage

UNAVAILABLE = "unavailable"
_SECONDS_BETWEEN_READINGS = 2.0
_HARMLESS_FAULTS = 200
"""A few pages come late in any process: code that has not run yet, or a rare token's row."""
_HARMLESS_SWAP = 8 * 2**20
_DRIFT, _STANDARD_ERRORS, _FEWEST_IN_PART = 1.25, 4, 8
_FEWEST_SECONDS = 20


class ConditionMonitor:
    """Reads the sensors and the worker's usage between requests, never during one.

    `earlier` is the report of a run that now resumes. `shared` says that requests do not have the
    machine to themselves. `server_bytes` is added to the worker's memory.
    """

    def __init__(
        self, earlier: Conditions | None = None, *, shared: bool = False, server_bytes: int = 0
    ) -> None:
        self._server_bytes = server_bytes
        self._maxima: dict[str, Any] = {"peak_rss_bytes": 0, "swapping": False, "paging": False}
        self._maxima |= dict.fromkeys(("celsius", "throttled", "under_voltage"), UNAVAILABLE)
        self._maxima |= earlier or {}
        self._maxima["shared"] = shared or self._maxima.get("shared", False)
        self._maxima["sittings"] = self._maxima.get("sittings", 0) + 1  # Starts and resumes.
        self._first, self._swap, self._due = read_sensors(), _swap_used(), 0.0

    def note(self, usage: Usage, *, last: bool = False) -> None:
        self._keep_max("peak_rss_bytes", usage.peak_rss_bytes + self._server_bytes)
        self._keep_max("paging", usage.major_faults > _HARMLESS_FAULTS)
        self._keep_max("swapping", (usage.swapped_bytes or 0) > _HARMLESS_SWAP)
        if last or time.monotonic() >= self._due:
            self._read(read_sensors())
            if usage.swapped_bytes is None:
                self._keep_max("swapping", _swap_used() - self._swap > _HARMLESS_SWAP)
            self._due = time.monotonic() + _SECONDS_BETWEEN_READINGS

    def report(self) -> Conditions:
        """Return the highest temperature and memory seen, and whether each condition ever held."""
        return cast(Conditions, dict(self._maxima))

    def _read(self, now: Reading) -> None:
        self._keep_max("celsius", now.celsius)
        self._keep_max("under_voltage", now.voltage_alarm)
        if now.firmware is not None:
            # A "since boot" bit counts only if it was set during this run, between two readings.
            before = now.firmware if self._first.firmware is None else self._first.firmware
            bits = now.firmware | (now.firmware & ~before) >> SINCE_BOOT
            self._keep_max("under_voltage", bool(bits & UNDER_VOLTAGE))
            self._keep_max("throttled", bool(bits & THROTTLED))

    def _keep_max(self, key: str, value: float | None) -> None:
        if value is not None:
            known = self._maxima[key]
            self._maxima[key] = value if known == UNAVAILABLE else max(known, value)


def _swap_used() -> int:
    return psutil.swap_memory().used


def drift(costs: Sequence[float], seconds: float) -> float | None:
    """Return the ratio of a run's slowest quarter to its fastest, or None if chance explains it.

    Users come in a random order, so on a steady machine the quarters differ by chance alone. In a
    few `seconds` nothing heats up, and one burst of another program's fills a whole quarter.
    """
    if seconds < _FEWEST_SECONDS or (count := min(4, len(costs) // _FEWEST_IN_PART)) < 2:
        return None
    parts = np.array_split(np.log(np.maximum(costs, 1e-9)), count)
    medians = [float(np.median(part)) for part in parts]
    gap = max(medians) - min(medians)
    deviations = np.concatenate([abs(part - np.median(part)) for part in parts])
    # A median's standard error is 1.25 σ/√n, and σ is 1.48 median deviations.
    error = 1.25 * 1.48 * float(np.median(deviations)) * math.sqrt(2 / len(parts[-1]))
    return math.exp(gap) if gap > max(math.log(_DRIFT), _STANDARD_ERRORS * error) else None


def flags_of(conditions: Conditions) -> list[str]:
    """Return the reasons why a run's latencies may be off."""
    found = ["drifting"] if conditions.get("drift") else []
    happened = ("swapping", "paging", "throttled", "under_voltage")
    return found + [key.replace("_", "-") for key in happened if conditions.get(key) is True]
