"""Read temperature, throttling and under-voltage. A sensor that the device lacks gives None."""

import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edge_rec.core.reading import system_text

# The bits of `vcgencmd get_throttled`, from Raspberry Pi's documentation. Throttling is any of
# "Arm frequency capped", "currently throttled" and "soft temperature limit active".
UNDER_VOLTAGE, THROTTLED = 0x1, 0x2 | 0x4 | 0x8
SINCE_BOOT = 16
"""The same bits, shifted by this, say that it has happened since the boot."""

SYSFS = Path("/sys")
_FIRMWARE = "devices/platform/soc*/*firmware/get_throttled"


@dataclass(frozen=True)
class Reading:
    celsius: float | None
    firmware: int | None
    """A Raspberry Pi's throttling bits."""
    voltage_alarm: bool | None
    """The kernel's under-voltage alarm, for a Pi whose firmware cannot be asked."""


def read_sensors() -> Reading:
    return Reading(_celsius(), _firmware(), _voltage_alarm())


def _celsius() -> float | None:
    """Return the hottest zone's temperature. The kernel gives millidegrees, or 0 if it is dead."""
    texts = map(system_text, SYSFS.glob("class/thermal/thermal_zone*/temp"))
    return max((int(text) / 1000 for text in texts if text.isdigit() and int(text)), default=None)


def vcgencmd(question: str) -> str:
    """Return the answer of a Raspberry Pi's firmware, or nothing where it cannot be asked."""
    if program := shutil.which("vcgencmd"):
        with suppress(OSError, subprocess.TimeoutExpired):
            asked = subprocess.run([program, question], capture_output=True, timeout=2)
            return asked.stdout.decode(errors="replace")
    return ""


def _firmware() -> int | None:
    """Return a Pi's throttling bits, from `vcgencmd` or from the file that older kernels have."""
    if found := re.fullmatch(r"throttled=0x([0-9a-fA-F]+)\s*", vcgencmd("get_throttled")):
        return int(found[1], 16)
    texts = map(system_text, SYSFS.glob(_FIRMWARE))
    return next((int(text, 16) for text in texts if re.fullmatch("[0-9a-f]+", text)), None)


def _voltage_alarm() -> bool | None:
    every = SYSFS.glob("class/hwmon/hwmon*")
    monitors = (monitor for monitor in every if system_text(monitor / "name") == "rpi_volt")
    alarms = (system_text(monitor / "in0_lcrit_alarm") for monitor in monitors)
    return next((alarm == "1" for alarm in alarms if alarm in ("0", "1")), None)
