"""The workstation's side of `run --on`: send a pack, have it measured, and fetch the runs."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from edge_rec.core.reading import digest, file_digest
from edge_rec.evaluation.latency.timing import REQUESTS_FOR_A_P95
from edge_rec.evaluation.runs.folder import SUMMARY, TIMING, USERS, new_run, read_summary
from edge_rec.remote.device import Device
from edge_rec.remote.ssh import DeviceError
from edge_rec.report.compare import Comparison
from edge_rec.report.stats.device_rows import DeviceRuns
from edge_rec.study.device_job import JOBS
from edge_rec.study.evaluation import Evaluation
from edge_rec.study.folder import study_id
from edge_rec.study.pack import MANIFEST, fill_pack
from edge_rec.study.progress import Tracker
from edge_rec.study.ship_file import copy_as_measured
from edge_rec.study.steps import Evaluate

_RUN_FILES = (SUMMARY, USERS, TIMING)


def device_folder(out: Path, host: str) -> Path:
    return out / "devices" / quote(host, safe="@")


def measure(
    device: Device, evaluation: Evaluation, steps: Sequence[Evaluate], out: Path, rebuild: bool
) -> DeviceRuns:
    """Evaluate GGUF files on a sample of users there. Each run lands at its step's output."""
    folder = device_folder(out, device.host)
    users = min(evaluation.protocol.users or REQUESTS_FOR_A_P95, REQUESTS_FOR_A_P95)
    sample = replace(evaluation, protocol=evaluation.protocol.replace(users=users, lists=None))
    with TemporaryDirectory() as name:
        pack = Path(name)
        digests = fill_pack(pack, sample, steps, {}, lambda file, to: to.symlink_to(file.resolve()))
        digests[MANIFEST] = file_digest(pack / MANIFEST)
        device.send({sha256: pack / file for file, sha256 in digests.items()})
    job = digest(str((folder / steps[0].output).resolve()))[:16]
    flags = ["--requests", str(evaluation.fewest_requests), *["--rebuild"] * rebuild]
    failed = device.run("device-job", job, digests[MANIFEST], *flags)["failed"]
    finished = [step for step in steps if step.row not in failed]
    with device.connection.fetched(f"{JOBS}/{job}/runs") as runs:
        for step in finished:
            if read_summary(runs / step.row)["model_sha256"] != digests[Path(step.model).name]:
                raise DeviceError(f"Another study has replaced the runs on {device.host}.")
            with new_run(folder / step.output) as draft:
                for file in filter(Path.exists, (runs / step.row / n for n in _RUN_FILES)):
                    shutil.copyfile(file, draft / file.name)
    return DeviceRuns(device.host, {step.row: folder / step.output for step in finished}, failed)


def measure_rows(
    devices: Sequence[Device], evaluation: Evaluation, tracker: Tracker, rebuild: bool
) -> list[DeviceRuns]:
    """Measure the plan's GGUF files on each device, one device after another."""
    steps = [s for s in tracker.evaluations if s.engine and s.row not in tracker.failed_rows]
    measured = [measure(device, evaluation, steps, tracker.out, rebuild) for device in devices]
    for runs in measured:
        if not runs.folders:
            raise DeviceError(f"No file runs on {runs.host}. {[*runs.failed.values()][-1]}")
    return measured


def ship(devices: Sequence[Device], comparison: Comparison, models: Path, out: Path) -> None:
    """Put each device's chosen file on it. `models` is the folder of the evaluated files."""
    chosen = {choice.get("host"): choice["run"] for choice in comparison.verdict["ship"]}
    rows, refitted = {row["name"]: row for row in comparison.rows}, comparison.selection.refitted
    for device in devices:
        if row := rows.get(chosen.get(device.host, "")):
            file = models / row["model"]
            with TemporaryDirectory(dir=out, prefix=".") as folder:
                copy = Path(folder, file.name)
                copy_as_measured((refitted or {}).get(file.stem, file), row, copy)
                device.ship(copy, out.resolve().name, study_id(out))
