"""Measures the machine's power draw, where a sensor tells it to an ordinary user."""

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from edge_rec.core import sensors
from edge_rec.core.reading import system_text

PowerSensor = Literal["pmic", "rapl"]
_SECONDS_BETWEEN_SAMPLES = 0.2
_RAIL = re.compile(r"(\w+)_([AV]) \w+\(\d+\)=(\d+\.?\d*)")


class Power(NamedTuple):
    watts: float
    sensor: PowerSensor


def has_power_sensor() -> bool:
    return bool(_pmic_watts() or _rapl_counters())


def mean_power(work: Callable[[], object]) -> Power | None:
    """Return the mean power while `work` runs, or None if the sensor tells nothing."""
    if _pmic_watts():
        return _sampled_from_pmic(work)
    before, began = _rapl_counters(), time.perf_counter()
    work()
    seconds, after = time.perf_counter() - began, _rapl_counters()
    if after.keys() != before.keys():
        return None
    microjoules = sum((after[zone][0] - count) % limit for zone, (count, limit) in before.items())
    # A virtual machine may have counters that never move.
    return Power(microjoules / 1e6 / seconds, "rapl") if microjoules else None


def _sampled_from_pmic(work: Callable[[], object]) -> Power | None:
    samples = []
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        while not wait([working], _SECONDS_BETWEEN_SAMPLES).done:
            if (watts := _pmic_watts()) and not working.done():
                samples.append(watts)
        working.result()
    return Power(fmean(samples), "pmic") if samples else None


def _pmic_watts() -> float:
    """Return the sum of volts times amperes over a Pi 5's supply rails, or 0 on any other board."""
    readings = _RAIL.findall(sensors.vcgencmd("pmic_read_adc"))
    volts = {rail: float(value) for rail, unit, value in readings if unit == "V"}
    return sum(float(value) * volts.get(rail, 0) for rail, unit, value in readings if unit == "A")


def _rapl_counters() -> dict[Path, tuple[int, int]]:
    """Return each CPU package's microjoules so far, and the count at which they wrap around."""
    counters = {}
    for zone in sensors.SYSFS.glob("class/powercap/intel-rapl:*"):
        name, count, limit = (
            system_text(zone / file) for file in ("name", "energy_uj", "max_energy_range_uj")
        )
        if name.startswith("package") and count.isdigit() and limit.isdigit():
            counters[zone] = int(count), int(limit) + 1
    return counters
