"""The limits that Linux's control groups, of either version, set on this process."""

import math
from collections.abc import Iterator
from pathlib import Path

from edge_rec.core.reading import system_text

MOUNT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of all above it, whose limits apply too.

    In a container, the mount's root may be the group itself, and the others are then missing.
    """
    for line in system_text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (MOUNT / controllers / each for each in (group, *group.parents))


def core_limits() -> Iterator[int]:
    """Yield each CPU quota, as a number of cores."""
    for group in _groups("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [word for name in names for word in system_text(group / name).split()]:
            case [quota, period] if quota.isdigit():
                yield math.ceil(int(quota) / int(period))


def memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each memory limit in bytes, and how much of it is available. Cached files are."""
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            if (limit := system_text(group / limit_file)).isdigit():
                words = system_text(group / "memory.stat").split()
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
                cached = sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                used = int(system_text(group / usage_file) or 0) - cached
                yield int(limit), max(0, int(limit) - max(0, used))
