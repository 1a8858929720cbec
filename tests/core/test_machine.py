"""The cores and the memory that a process has, from made-up control groups and a made-up Mac."""

import os
from types import SimpleNamespace

import psutil
import pytest

from edge_rec.core import cgroups, machine

GB = 10**9
NESTED = {
    "a/cpu.max": "250000 100000",
    "a/b/cpu.max": "max 100000",
    "a/b/memory.max": "max",
    "a/memory.max": 2 * GB,
    "a/memory.current": GB,
    "a/memory.stat": f"anon 5\nactive_file {GB // 8}\ninactive_file {GB // 8}",
}
VERSION_1_IN_A_CONTAINER = {
    "cpu,cpuacct/cpu.cfs_quota_us": 250000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 2 * GB,
    "memory/memory.usage_in_bytes": GB,
    "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {GB // 4}",
}
VERSION_1_UNLIMITED = {
    "cpu/cpu.cfs_quota_us": -1,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 9223372036854771712,
}


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    memory = SimpleNamespace(total=16 * GB, available=9 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine, "_mac_setting", lambda _: "")
    monkeypatch.setattr(machine, "_performance_cores", machine._performance_cores.__wrapped__)


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/a/b", NESTED, 3, (2 * GB, 1.25 * GB)),
        ("0::/elsewhere", NESTED, 8, (16 * GB, 9 * GB)),
        ("4:cpu,cpuacct:/d/1\n3:memory:/d/1", VERSION_1_IN_A_CONTAINER, 3, (2 * GB, 1.25 * GB)),
        ("4:cpu:/\n3:memory:/\n1:name=systemd:/", VERSION_1_UNLIMITED, 8, (16 * GB, 9 * GB)),
    ],
)
def test_the_tightest_limit_above_the_process_counts(tmp_path, membership, files, cores, memory):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.default_threads(), machine.memory_bytes()) == (cores, memory)


@pytest.mark.parametrize(
    ("levels", "fast"),
    [
        ([("Performance", 6), ("Efficiency", 2)], 6),
        ([("Super", 2), ("Performance", 6)], 8),
        ([("Super", 2), ("Performance", 2), ("Efficiency", 4)], 4),
        ([("", 4), ("", 4)], 4),
        ([("Standard", 8)], 8),
    ],
)
def test_only_a_macs_efficiency_cores_are_left_out(monkeypatch, levels, fast):
    sysctl = {"hw.nperflevels": str(len(levels))}
    for n, (name, cores) in enumerate(levels):
        sysctl |= {f"hw.perflevel{n}.name": name, f"hw.perflevel{n}.physicalcpu": str(cores)}
    monkeypatch.setattr(machine, "_mac_setting", sysctl.__getitem__)
    assert (machine.usable_cores(), machine.default_threads()) == (set(range(8 - fast, 8)), fast)
