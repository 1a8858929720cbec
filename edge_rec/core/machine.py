"""Report facts about the computer that this process runs on."""

import os
import platform
import resource
import subprocess
import sys
from functools import cache
from typing import NotRequired

import psutil
from typing_extensions import TypedDict

from edge_rec.core import cgroups
from edge_rec.core.reading import system_text


def _field(path: str, name: str) -> str | None:
    pairs = (line.partition(":") for line in system_text(path).splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() == name), None)


def _mac_setting(name: str) -> str:
    if sys.platform != "darwin":
        return ""
    asked = subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, check=False)
    return asked.stdout.decode().strip()


@cache
def _performance_cores() -> int:
    """Return how many of a Mac's cores are not for efficiency, or 0 on any other machine.

    An M5 Pro's levels are Super and Performance. A macOS that names none has one fast level.
    """
    levels = [f"hw.perflevel{n}" for n in range(int(_mac_setting("hw.nperflevels") or 0))]
    more = [
        level for level in levels[1:] if _mac_setting(f"{level}.name") not in ("Efficiency", "")
    ]
    return sum(int(_mac_setting(f"{level}.physicalcpu")) for level in levels[:1] + more)


def usable_cores() -> set[int]:
    """Return the numbers of the CPUs that this process should run on."""
    every = range(os.cpu_count() or 1)
    # A Mac numbers its efficiency cores first. A thread on one would hold the rest back.
    if fast := _performance_cores():
        return set(every[-fast:])
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(every)


def default_threads() -> int:
    """Return one thread per core that this process may really use.

    ggml's threads spin while they wait, so more threads than cores is many times slower.
    """
    usable = len(usable_cores())
    # A small virtual machine's two CPUs are often one core's two threads, and both help.
    return min(usable, max(psutil.cpu_count(logical=False) or usable, 2), *cgroups.core_limits())


def peak_rss_bytes() -> int:
    """Return the most memory that this process has held resident."""
    # On Linux, ru_maxrss starts from the parent's peak. VmHWM is the process's own.
    if peak := _field("/proc/self/status", "VmHWM"):
        return int(peak.split()[0]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def swapped_bytes() -> int | None:
    """Return how much of this process is in swap, or None outside Linux."""
    swapped = _field("/proc/self/status", "VmSwap")
    return int(swapped.split()[0]) * 1024 if swapped else None


def major_faults() -> int:
    """Return how often this process has had to wait for a page from the disk."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def memory_bytes() -> tuple[int, int]:
    """Return the total memory that a process could have here, and how much of it is available."""
    memory = psutil.virtual_memory()
    totals, free = zip((memory.total, memory.available), *cgroups.memory_limits(), strict=True)
    return min(totals), min(free)


@cache
def cpu_flags() -> set[str]:
    """Return the instruction sets that Linux reports."""
    flags = _field("/proc/cpuinfo", "flags") or _field("/proc/cpuinfo", "Features") or ""
    return set(flags.split())


def under_rosetta() -> bool:
    return _mac_setting("sysctl.proc_translated") == "1"


def version_of(package: str) -> str | None:
    from importlib import metadata  # Slow to import, and `recommend` has no use for it.

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


class MachineRecord(TypedDict):
    cpu: str
    system: NotRequired[str]
    python: NotRequired[str]


def describe() -> MachineRecord:
    cpu = _field("/proc/cpuinfo", "model name") or _field("/proc/cpuinfo", "Model")
    board = system_text("/proc/device-tree/model").strip("\0")
    return {
        "cpu": board or cpu or _mac_setting("machdep.cpu.brand_string") or platform.machine(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
