"""`--on`, against a real sshd."""

import errno
import filecmp
import json
import os
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import requests

from edge_rec import UserError
from edge_rec.core.reading import file_digest
from edge_rec.remote import package
from edge_rec.remote.device import Device
from edge_rec.remote.ssh import Connection
from tests.support.processes import PATIENCE, lists_of, wait_for

ROOT = Path(__file__).parents[2]
ROWS = ("dense-f32", "dense-q8_0")


PAUSE_HALF_WAY = f"""
import pathlib, sys, time
if "device-job" in sys.orig_argv:
    from edge_rec.evaluation.runs.journal import Journal
    append = Journal.append
    def append_and_pause(journal, *arguments):
        append(journal, *arguments)
        for lines in pathlib.Path().glob("jobs/*/runs/{ROWS[1]}/users.jsonl"):
            if len(lines.read_bytes().splitlines()) >= 10:
                pathlib.Path("paused").touch()
                time.sleep({PATIENCE})
    Journal.append = append_and_pause
"""


def drop_connection_half_way(root, pool):
    """The device's job pauses in its second row, so that it cannot end before the drop."""
    [packages] = root.glob("venv/lib/*/site-packages")
    (hook := packages / "pause.pth").write_text(f"import sys; exec({PAUSE_HALF_WAY!r}, {{}})\n")

    def drop():
        try:
            wait_for((root / "paused").exists)
        finally:
            hook.unlink()
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if process.name() == "ssh":
                        process.kill()

    return pool.submit(drop)


def check_the_manuals_unit(home, shipped):
    [unit] = re.findall(r"```ini\n(.*?)```", (ROOT / "docs/shipping.md").read_text(), re.DOTALL)
    words = re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1].split()
    command = [*(word.replace("%h", str(home)) for word in words), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd="/", env={}) as server:
        try:
            url = re.search(r"http://127.0.0.1:\d+", server.stderr.readline())[0]
            assert requests.get(f"{url}/health").json()["sha256"] == file_digest(shipped)
        finally:
            server.terminate()
    assert server.returncode == 0  # Otherwise systemd would count a stop as a failure.


def test_a_study_survives_a_dropped_connection_and_then_sends_nothing_again(
    cli, quick, pi, trained_on_codes, data, tmp_path, monkeypatch
):
    (study := tmp_path / "s.toml").write_text(
        f'data = "{data}"\nrounds = 6\nbaselines = []\nalso_on_llama = []\n'
        f'variant = [{{quant = ["f32", "q8_0"]}}]\n[model]\ncheckpoint = "{trained_on_codes}"'
    )
    out, root = tmp_path / "-it's `a` $folder/shop", pi.home / ".edge-rec"
    arguments = ("run", study, "--on", "pi", "--out", out, "--max-latency", "900s", "--json")
    with ThreadPoolExecutor(1) as pool:
        dropping = drop_connection_half_way(root, pool)
        dropped = cli(*arguments)
    dropping.result()
    assert dropped.refused("pi failed", "the same command carries on")
    [lines] = root.glob(f"jobs/*/runs/{ROWS[1]}/users.jsonl")
    wait_for(lambda: not psutil.Process(pi.pid).children())
    assert not list(lines.parents[1].glob("*/timing.json")) and not (out / "ship.gguf").exists()
    kept = b"".join(lines.read_bytes().splitlines(keepends=True)[:10])

    # A power cut leaves files that have their name and size, and not their contents.
    [code] = root.glob("code/*/edge_rec/study/device_job.py")
    for file in (code, root / "files" / file_digest(out / f"gguf/{ROWS[1]}.gguf")):
        file.write_bytes(bytes(file.stat().st_size))
    outcome = cli(*arguments)
    assert re.findall(r"pi: Sending (\S+)", outcome.err) == [f"{ROWS[1]}.gguf"]
    assert "pi: Timing, interleaved: 6/6 rounds" in outcome.err
    assert (out / "devices/pi/runs" / ROWS[1] / "users.jsonl").read_bytes().startswith(kept)
    for name, row in zip(ROWS, outcome.json["runs"], strict=True):
        there = out / "devices/pi/runs" / name
        assert lists_of(there) == lists_of(out / "runs" / name)
        timed = json.loads((there / "timing.json").read_text())["figures"]
        assert (row["name"], row["host"], row["latency_ms"]) == (name, "pi", timed["latency_ms"])
        assert row["timed_requests"] >= 100 and row["peak_rss_bytes"] < 150e6  # torch takes more.
    assert outcome.json["verdict"]["text"].startswith("pi: Ship ")
    assert filecmp.cmp(out / "ship.gguf", root / "ship/shop.gguf", shallow=False)
    assert (
        cli("compare", out, "--max-latency", "900s", "--json").json["runs"] == outcome.json["runs"]
    )

    log = tmp_path / "ssh.log"
    monkeypatch.setenv("EDGE_REC_SSH", f"{pi.ssh} -v -E {shlex.quote(str(log))}")
    again = cli(*arguments)
    assert again.json == outcome.json and "Sending" not in again.err
    sent = sum(map(int, re.findall(r"Transferred: sent (\d+)", log.read_text())))
    assert 0 < sent < 100_000
    check_the_manuals_unit(pi.home, out / "ship.gguf")


def test_a_full_disk_on_the_device_is_named_and_leaves_no_part_of_a_file(pi, tmp_path, monkeypatch):
    (device := Device("pi")).install()
    (model := tmp_path / "m.gguf").write_bytes(b"earlier")
    device.ship(model, "店", "id")
    model.write_bytes(os.urandom(2_000_000))
    device.send({file_digest(model): model})
    root = pi.home / ".edge-rec"
    before = set(root.glob("files/*"))

    limited = [*device.connection._ssh, "trap '' XFSZ; ulimit -f 1000;"]
    monkeypatch.setattr(device.connection, "_ssh", limited)
    for _ in ("copying it into ship/", "sending it"):
        with pytest.raises(UserError, match=r"disk .*is full"):
            device.ship(model, "店", "id")
        assert {f.name: f.read_bytes() for f in root.glob("ship/*")} == {"店.gguf": b"earlier"}
        assert set(root.glob("files/*")) == before
        model.write_bytes(os.urandom(2_000_000))


def test_doctor_checks_this_very_code_on_the_device(cli, pi):
    facts = cli("doctor", "--on", "pi", "--json").json
    assert (facts["host"], facts["ok"], facts["extras"]) == ("pi", True, [])
    there = pi.home / f".edge-rec/code/{package.code_digest()}/edge_rec"
    files = [str(p.relative_to(package.FOLDER)) for p in package.FOLDER.rglob("*.*")]
    files = [name for name in files if "__pycache__" not in name]
    assert filecmp.cmpfiles(package.FOLDER, there, files, shallow=False)[0] == files
    assert [path.name for path in pi.home.iterdir()] == [".edge-rec"]


def test_a_device_is_held_to_the_tested_versions(pi, tmp_path, monkeypatch):
    """Its pip has no index, so it fails if it is asked for a version that is not installed."""
    Device("pi").install()
    ignored = shutil.ignore_patterns("__pycache__")
    monkeypatch.setattr(package, "FOLDER", tmp_path / "edge_rec")
    shutil.copytree(ROOT / "edge_rec", package.FOLDER, ignore=ignored)
    versions = package.FOLDER / "remote/constraints.txt"
    assert versions.read_text() == (ROOT / "constraints.txt").read_text()
    versions.write_text("tenacity==9.0.0\n")
    with pytest.raises(UserError, match="pip could not install"):
        Device("pi").install()


def test_an_unknown_host_key_is_refused_before_any_work(cli, pi, data, tmp_path):
    known = (pi.folder / "known_hosts").read_bytes()
    outcome = cli("run", data, "--on", "stranger", "--out", tmp_path / "out")
    assert outcome.refused("stranger", "Host key verification failed")
    assert (pi.folder / "known_hosts").read_bytes() == known and not (tmp_path / "out").exists()


def test_names_reach_the_device_as_they_are(pi, tmp_path, monkeypatch):
    awkward = "-a 'b' \"c\" $(d) `e`; *\n"
    (folder := tmp_path / awkward).mkdir()
    (folder / awkward).write_text("text")
    monkeypatch.chdir(folder)
    connection = Connection("pi")
    assert connection.run('printf %s "$1"', awkward) == awkward
    connection.send({"copy": Path(awkward)}, "sent")
    with connection.fetched("sent") as copy:
        assert (copy / "copy").read_text() == "text"


@pytest.mark.parametrize("can_link", [True, False])
def test_rsync_is_given_no_symbolic_link(pi, tmp_path, monkeypatch, can_link):
    """A Mac's openrsync fails on one, and so does this wrapper."""
    (rsync := tmp_path / "rsync").write_text(
        f'#!/bin/sh\n[ -z "$(find . -type l)" ] && exec {shutil.which("rsync")} "$@"\n'
    )
    rsync.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    if not can_link:
        monkeypatch.setattr(Path, "hardlink_to", Mock(side_effect=OSError(errno.EXDEV, "")))
    (folder := tmp_path / "folder").mkdir()
    (folder / "link").symlink_to(rsync)
    Connection("pi").send({"file": folder / "link", "folder": folder}, "sent")
    for name in ("file", "folder/link"):
        assert (pi.home / ".edge-rec/sent" / name).read_bytes() == rsync.read_bytes()


@pytest.mark.parametrize("host", ["", "-V", "two words", "it's", "a;b", "$(a)", "..", "pi\n"])
def test_a_host_that_is_no_name_never_reaches_ssh(host, monkeypatch):
    monkeypatch.setenv("EDGE_REC_SSH", "false")
    with pytest.raises(UserError, match="is neither"):
        Connection(host)


def test_an_installed_package_needs_what_its_checkout_does(tmp_path, monkeypatch):
    listed = ["numpy>=2", "torch>=2; extra == 'build'", "uvicorn>=0.30; extra == 'serve'"]
    assert {"llama-cpp-python", "uvicorn"} < {
        re.split("[>=]", r)[0] for r in package.requirements()
    }
    monkeypatch.setattr(package, "FOLDER", tmp_path / "edge_rec")
    monkeypatch.setattr(package.metadata, "requires", lambda _: listed)
    assert package.requirements() == ["numpy>=2", "uvicorn>=0.30"]


def test_a_changed_file_is_another_version(tmp_path, monkeypatch):
    before = package.code_digest()
    ignored = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(package.FOLDER, tmp_path / "edge_rec", ignore=ignored)
    monkeypatch.setattr(package, "FOLDER", copy)
    assert package.code_digest() == before
    os.truncate(copy / "api.py", 9)
    assert package.code_digest() != before
