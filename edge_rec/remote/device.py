"""A device with this very edge-rec installed, in a folder of its own."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edge_rec.core.errors import UserError, is_disk_full
from edge_rec.core.reading import file_digest
from edge_rec.core.text import amount_of_bytes
from edge_rec.remote import package
from edge_rec.remote.installer import CHECK_PYTHON
from edge_rec.remote.ssh import ROOT, Connection, DeviceError

log = logging.getLogger(__name__)

FILES = "files"
"""The folder of the files that were sent, each named by its SHA-256."""

_PREPARE = """
command -v rsync >/dev/null || { echo 'Error: It has no rsync: apt install rsync' >&2; exit 2; }
chmod 700 .; mkdir -p "$@"
"""
# ssh starts no login shell, so a Mac's PATH lacks the folders of Homebrew and of python.org.
_INSTALL = f"""
PATH=$PATH:/opt/homebrew/bin:/usr/local/bin:$HOME/.local/bin
code=$1; shift
for python in python3 python3.14 python3.13 python3.12 python3.11; do
  if "$python" -c '{CHECK_PYTHON}' 2>/dev/null; then
    "$python" -I "$code/edge_rec/remote/installer.py" "$@"
    [ ! -e "$code/checked" ] || echo checked
    exit
  fi
done
echo 'Error: It has no Python 3.11 to 3.14. On a Mac: brew install python@3.13' >&2; exit 2
"""
_PYTHON = 'export PYTHONPATH="$PWD/$1" PYTHONUTF8=1 EDGE_REC_CACHE="$PWD/cache"; code=$1; shift'
_DOCTOR = f"""{_PYTHON}
rm -f "$code/checked"
venv/bin/python -P -m edge_rec doctor --json && : >"$code/checked" || [ $? = 2 ]
"""
_COMMAND = f"""{_PYTHON}
set -- venv/bin/python -P -m edge_rec "$@"
[ ! -x /usr/bin/caffeinate ] || set -- /usr/bin/caffeinate -i "$@"
exec "$@"
"""


class Device:
    def __init__(self, host: str) -> None:
        self.host, self.connection = host, Connection(host)
        self._code = f"code/{package.code_digest()}"

    def install(self) -> bool:
        """Install whatever is missing. Tell whether this install has passed `doctor` before."""
        log.info("Checking %s.", self.host)
        self.connection.run(_PREPARE, self._code, FILES, "ship")
        self.connection.send({"edge_rec": package.FOLDER}, self._code)
        said = self.connection.run(
            _INSTALL, self._code, *package.requirements(), on_line=self._show
        )
        return said.endswith("checked\n")

    def examine(self) -> dict[str, Any]:
        """Return what `doctor` finds there."""
        return {"host": self.host, **self._parsed(self.connection.run(_DOCTOR, self._code))}

    def run(self, *arguments: str) -> dict[str, Any]:
        """Run a command of edge-rec's, show its progress, and return its JSON."""
        output = self.connection.run(_COMMAND, self._code, *arguments, on_line=self._show)
        return self._parsed(output)

    def send(self, files: Mapping[str, Path]) -> None:
        """Send those of the files, given by their SHA-256, that the device lacks."""

        def show(name: str) -> None:
            if file := files.get(name):
                self._show(f"Sending {file.name} ({amount_of_bytes(file.stat().st_size)}).")

        try:
            self.connection.send(files, FILES, show)
        except DeviceError as error:
            if not is_disk_full(error):
                raise
            self.connection.run('rm -f "$@"', *(f"{FILES}/{name}" for name in files))
            raise DeviceError(
                f"The disk of {self.host} is full. Free some space there, and repeat the command."
            ) from error

    def ship(self, file: Path, name: str, study_id: str) -> None:
        """Put a file where a server can load it. A running server keeps the file that it has."""
        sha256, name = file_digest(file), re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"
        self.send({sha256: file})
        path = self.run("device-ship", sha256, name, study_id)["file"]
        command = f"~/{ROOT}/bin/edge-rec serve ~/{ROOT}/{path}"
        log.info("The file to ship is on %s. To serve it there as measured: %s", self.host, command)

    def _show(self, line: str) -> None:
        log.info("%s: %s", self.host, line)

    def _parsed(self, output: str) -> dict[str, Any]:
        try:
            return json.loads(output)
        except ValueError:
            raise DeviceError(f"{self.host} gave no JSON, but {output[:200]!r}.") from None


def ready_devices(hosts: Sequence[str]) -> list[Device]:
    """Install edge-rec on each host if it is missing, and refuse one on which models cannot run."""
    if len(set(hosts)) < len(hosts):
        raise UserError("--on names the same host twice.")
    devices = [Device(host) for host in hosts]
    for device in devices:
        for finding in () if device.install() else device.examine()["findings"]:
            text = f"{device.host}: {finding['problem']} {finding['remedy']}"
            if finding["fatal"]:
                raise DeviceError(f"{text}\nIts pip is ~/{ROOT}/venv/bin/pip.")
            log.warning("%s", text)
    return devices
