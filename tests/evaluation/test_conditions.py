import os
from collections import namedtuple
from itertools import count
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from edge_rec.core import power, sensors
from edge_rec.evaluation.latency import timing
from edge_rec.evaluation.latency.conditions import ConditionMonitor, drift, flags_of
from edge_rec.evaluation.options import TimeOptions
from edge_rec.evaluation.workers import pool
from edge_rec.evaluation.workers.process import Usage, Worker
from edge_rec.report.timed_files import timed_rows, timed_table
from edge_rec.runtime.bindings.llama import llama

CALM = Usage(10**8, 0, 0)


@pytest.fixture
def board(tmp_path, monkeypatch):
    """Writes a file of a made-up /sys, or with the name vcgencmd, what that program prints."""
    monkeypatch.setattr(sensors, "SYSFS", tmp_path / "sys")
    monkeypatch.setenv("PATH", f"{tmp_path / 'sys'}{os.pathsep}/bin")

    def write(name, text):
        (path := tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\necho '{text}'\n" if name == "vcgencmd" else f"{text}\n")
        path.chmod(0o755)

    return write


def seen(monitor):
    monitor.note(CALM, last=True)
    return tuple(monitor.report()[key] for key in ("celsius", "throttled", "under_voltage"))


def test_a_missing_or_broken_sensor_is_unavailable_and_never_zero(board):
    assert seen(ConditionMonitor()) == ("unavailable",) * 3
    board("class/thermal/thermal_zone0/temp", 0)
    board("vcgencmd", "Cannot open device file: /dev/vcio")
    assert seen(ConditionMonitor()) == ("unavailable",) * 3


@pytest.mark.parametrize(
    ("before", "after", "throttled", "under_voltage"),
    [
        ("0x0", "0x0", False, False),
        ("0x50005", "0x50005", True, True),
        ("0x50000", "0x50000", False, False),  # Since the boot, but before the run.
        ("0x0", "0x10000", False, True),  # Between two readings.
        ("0x10000", "0x90000", True, False),
        ("0x20002", "0x20002", True, False),
    ],
)
def test_a_pis_bits_count_only_for_the_time_of_the_run(
    board, before, after, throttled, under_voltage
):
    board("class/thermal/thermal_zone0/temp", 81230)
    board("vcgencmd", f"throttled={before}")
    seen(monitor := ConditionMonitor())
    board("class/thermal/thermal_zone0/temp", 60000)
    board("vcgencmd", f"throttled={after}")
    assert seen(monitor) == (81.23, throttled, under_voltage)


def test_sysfs_serves_where_there_is_no_vcgencmd(board):
    board("class/hwmon/hwmon1/name", "rpi_volt")
    board("class/hwmon/hwmon1/in0_lcrit_alarm", 1)
    assert seen(ConditionMonitor()) == ("unavailable", "unavailable", True)
    board("devices/platform/soc/soc:firmware/get_throttled", "e0008")
    assert seen(ConditionMonitor())[1] is True


def test_a_pi_5s_power_is_the_sum_over_its_rails(board, cli, quick, codes_gguf, monkeypatch):
    rails = (
        "   3V3_SYS_A current(1)=0.50000000A\n  VDD_CORE_A current(7)=2.00000000A\n"
        "   3V3_SYS_V volt(9)=3.30000000V\n  VDD_CORE_V volt(15)=0.80000000V\n"
        "     EXT5V_V volt(24)=5.10000000V"
    )
    board("vcgencmd", rails)
    monkeypatch.setattr(timing, "_SECONDS_FOR_POWER", 0.5)
    monkeypatch.setattr(power, "_SECONDS_BETWEEN_SAMPLES", 0.05)
    monkeypatch.setattr(timing, "REQUESTS_FOR_A_P95", 6)
    [timed] = timing.time_files([codes_gguf], TimeOptions(rounds=6, threads=1))
    seconds = sum(timed["round_ms"]) / 6 / 1000
    energy = {"joules": pytest.approx(3.25 * seconds), "watts": pytest.approx(3.25)}
    assert timed["figures"]["energy"] == energy | {"sensor": "pmic"}
    assert "energy" in timed_table(timed_rows([codes_gguf], [timed])).headings

    board("vcgencmd", 'error=1 error_msg="Command not registered"')
    shown = cli("time", codes_gguf, "--rounds", 6, "--threads", 1).out
    assert "latency" in shown and "energy" not in shown


def test_rapl_counts_each_package_once_and_may_wrap_around(board, monkeypatch):
    def counters(*microjoules):
        zones = {"0": "package-0", "1": "package-1", "0:0": "core", "2": "psys"}
        for (zone, name), used in zip(zones.items(), microjoules, strict=True):
            files = {"name": name, "energy_uj": used, "max_energy_range_uj": 10**8 - 1}
            for file, text in files.items():
                board(f"class/powercap/intel-rapl:{zone}/{file}", text)

    assert not power.has_power_sensor()
    counters(10**6, 99 * 10**6, 0, 0)
    monkeypatch.setattr(power, "time", SimpleNamespace(perf_counter=count(0, 2).__next__))
    assert power.mean_power(lambda: counters(7 * 10**6, 3 * 10**6, 5, 5)) == (5.0, "rapl")
    assert power.mean_power(lambda: None) is None


def test_swapping_and_paging_are_flagged_and_outlive_a_restart():
    first = ConditionMonitor()
    first.note(Usage(10**8, 0, 30))
    assert flags_of(first.report()) == []
    first.note(Usage(10**9, 10**8, 5000))
    (second := ConditionMonitor(first.report())).note(CALM)
    assert flags_of(second.report()) == ["swapping", "paging"]
    assert second.report()["peak_rss_bytes"] == 10**9


@pytest.mark.parametrize("users", [48, 200, 20_000])
def test_drift_is_told_from_noise(users):
    steady = np.random.default_rng(0).lognormal(0, 0.15, (200, users))
    assert sum(drift(run, 60) is not None for run in steady) <= 4
    assert sum(drift(run * np.repeat([1, 2], users // 2), 60) is not None for run in steady) >= 196
    assert drift(steady[0] * np.repeat([1, 2], users // 2), 3) is None


def test_a_run_whose_cpu_slows_down_half_way_is_flagged(
    cli, codes_gguf, data, tmp_path, monkeypatch
):
    class Slowing(Worker):
        """A real one, whose clock says that it has become ten times slower."""

        answered = 0

        def answer(self, job):
            reply, self.answered = super().answer(job), self.answered + 1
            reply.lines[0]["latency_ms"] = 1000.0 if self.answered > 40 else 100.0
            return reply

    monkeypatch.setattr(pool, "Worker", Slowing)
    arguments = ("eval", codes_gguf, "--data", data, "--threads", 1, "--out", tmp_path)
    assert "was changing in speed" in " ".join(cli(*arguments).out.split())
    assert cli(*arguments, "--json").json["conditions"]["drift"] == pytest.approx(10, rel=0.4)


def test_a_run_records_how_it_was_made(cli, codes_gguf, data, tmp_path):
    flags = ("--users", 3, "--search", "exact", "--threads", 1, "--out", tmp_path, "--json")
    summary = cli("eval", codes_gguf, "--data", data, *flags).json
    told = llama().llama_print_system_info().decode()
    assert summary["cpu_features"] and all(name in told for name in summary["cpu_features"])
    assert summary["versions"]["llama-cpp-python"] == llama().__version__
    assert (summary["threads"], summary["gpu_layers"], summary["proven"]) == (1, 0, 1)
    assert summary["load_seconds"] > 0 and summary["warm_up_ms"] > 0
    for part in ("prompt_ms", "search_ms"):
        assert 0 < summary[part]["p50"] <= summary[part]["p99"] < summary["latency_ms"]["p99"]


def test_what_cannot_fit_is_refused_before_it_starts(cli, codes_gguf, data, tmp_path, monkeypatch):
    memory = namedtuple("memory", "total available")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory(60 * 10**6, 10**6))
    arguments = ("eval", codes_gguf, "--data", data, "--users", 2, "--out", tmp_path / "run")
    assert cli(*arguments, "--workers", 2).refused("does not fit", "60 MB", "fewer --workers")
    assert not (tmp_path / "run").exists()
    assert "only 1.0 MB is free" in cli(*arguments, "--threads", 1).err


def test_gpu_layers_are_refused_where_they_would_be_ignored(cli, codes_gguf, data, tmp_path):
    arguments = ("eval", codes_gguf, "--data", data, "--gpu-layers", 2, "--out", tmp_path)
    assert cli(*arguments, "--engine", "ggml").refused("needs the llama engine")
    if not llama().llama_supports_gpu_offload():
        assert cli(*arguments).refused("Metal or CUDA")
