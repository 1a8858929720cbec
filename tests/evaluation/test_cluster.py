import json
import os
import signal
import socket
from contextlib import suppress

import pytest

from edge_rec.evaluation.workers import dask_pool
from tests.support.processes import lists_of, start, wait_for, wait_for_lines

distributed = pytest.importorskip("distributed")


@pytest.fixture
def dask(tmp_path):
    """A scheduler's address, and two workers with folders of their own. All are on loopback."""
    processes = []

    def launch(role, *arguments):
        (home := tmp_path / f"home-{len(processes)}").mkdir()
        local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        with (home / "log").open("w") as log:
            options = {"cwd": home, "stdout": log, "stderr": log, "process_group": 0}
            options["env"] = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(home)}
            processes.append(
                start(*arguments, *local, module=f"distributed.cli.dask_{role}", **options)
            )

    def announced():
        with suppress(FileNotFoundError, ValueError):
            return json.loads((tmp_path / "scheduler.json").read_text())["address"]

    try:
        launch("scheduler", "--port", 0, "--scheduler-file", tmp_path / "scheduler.json")
        address = wait_for(announced)
        for _ in range(2):
            launch("worker", address, "--nthreads", 1, "--no-nanny")
        with distributed.Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_two_workers_of_which_one_is_killed_give_the_local_lists(long_run, dask, tmp_path):
    (_, model, *rest), (address, workers), run = long_run[0], dask, tmp_path / "run"
    # The model's path is relative, so that it leads nowhere from the workers' folders.
    process = start(
        "eval", model.name, *rest, "--scheduler", address, "--out", run, cwd=model.parent
    )
    wait_for_lines(run, 3, process)
    assert len(list(tmp_path.glob("home-*/**/model.gguf"))) == 2
    workers[0].send_signal(signal.SIGKILL)
    assert not (run / "summary.json").exists()
    shown, said = process.communicate(timeout=300)
    assert process.returncode == 0, said
    assert lists_of(run) == long_run[1] and "served at once" in shown
    assert not list(tmp_path.glob("home-2/**/model.gguf"))


def test_a_scheduler_that_is_not_there_is_named(cli, long_run, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_pool, "_SECONDS_TO_CONNECT", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        assert cli(*long_run[0], "--scheduler", address, "--out", tmp_path / "r").refused(address)
    assert not (tmp_path / "r").exists()
