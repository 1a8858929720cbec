"""Runs commands on a device with the system's ssh, and copies folders with rsync.

No option here touches authentication or host keys, so the user's own configuration decides them.
"""

import os
import re
import shlex
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

from edge_rec.core.errors import UserError

ROOT = ".edge-rec"
"""The folder in the device's home that holds everything. Remote paths are relative to it."""
_HOST = re.compile(r"[\w\[][\w.@:%+=,/\[\]-]*")
_OPTIONS = ("-T", "-o", "ServerAliveInterval=15")  # Without it, ssh outlasts a power cut for ever.
_SSH_FAILED = 255
_LINES_KEPT, _LINES_REPEATED = 20, 5
"""A failure quotes this many of the last lines, or the fewer if they were shown as they came."""
# A Mac's openrsync has these options too. Checksums find a file that a power cut has damaged.
_RSYNC = ("rsync", "-rcv", "--partial", "-e", "sh rsh")
_ON_DISK = "/var/tmp"  # /tmp is often in memory, where a large model does not fit.
_IN_ROOT = f'cd "$HOME/{ROOT}"'

OnLine = Callable[[str], None]


class DeviceError(UserError):
    """A device cannot be reached or used, which is not the fault of any one file."""


def _stage(source: Path, target: Path) -> None:
    """Hard-link or copy a file or a folder. A Mac's openrsync cannot checksum a symbolic link."""
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            if entry.name != "__pycache__":
                _stage(entry, target / entry.name)
        return
    try:
        target.hardlink_to(source.resolve())
    except OSError:  # It is on another file system, or is another user's.
        shutil.copyfile(source, target)


class Connection:
    def __init__(self, host: str) -> None:
        # ssh would read a leading dash as an option, and gives the name to a ProxyCommand's shell.
        if not _HOST.fullmatch(host):
            raise UserError(f"--on takes an alias of ssh's, or user@name. {host!r} is neither.")
        command = os.environ.get("EDGE_REC_SSH")
        for program in ("rsync", *["ssh"] * (not command)):
            if not shutil.which(program):
                raise UserError(f"--on needs {program}, which is not on this machine's PATH.")
        ssh = ["sh", "-c", f'{command} "$@"', "ssh"] if command else ["ssh"]
        self.host, self._ssh = host, [*ssh, *_OPTIONS, "--", host]

    def run(self, script: str, *arguments: str, on_line: OnLine | None = None) -> str:
        """Run a POSIX shell script in `ROOT`, and return its standard output.

        `on_line` gets each line of its standard error. Its standard input ends only when the
        connection does.
        """
        script = f'set -e; umask 077; mkdir -p "$HOME/{ROOT}"; {_IN_ROOT}; {script}'
        command = [*self._ssh, shlex.join(["sh", "-c", script, "sh", *arguments])]
        with TemporaryFile() as output:
            self._call(command, on_line, output=output)
            output.seek(0)
            return output.read().decode(errors="replace")

    def send(self, sources: Mapping[str, Path], to: str, on_line: OnLine | None = None) -> None:
        """Copy files or folders into the folder `to`, under new names, unless they are there."""
        with self._rsync_folder() as folder:
            for name, source in sources.items():
                _stage(source, folder / "copied" / name)
            self._call([*_RSYNC, "copied/", f"device:{to}/"], on_line, cwd=folder)

    @contextmanager
    def fetched(self, remote: str) -> Iterator[Path]:
        """Yield a temporary copy of a folder on the device."""
        with self._rsync_folder() as folder:
            self._call([*_RSYNC, f"device:{remote}/", "copied/"], None, cwd=folder)
            yield folder / "copied"

    @contextmanager
    def _rsync_folder(self) -> Iterator[Path]:
        """Yield a folder for rsync to work in, with the script that it starts in place of ssh.

        Versions of rsync differ in how they quote, so it sees no host or path of the user's.
        """
        on_disk = "TMPDIR" not in os.environ and os.access(_ON_DISK, os.W_OK)
        with TemporaryDirectory(dir=_ON_DISK if on_disk else None) as name:
            folder = Path(name)
            (folder / "copied").mkdir()
            ssh = shlex.join([*self._ssh, f"{_IN_ROOT} &&"])
            script = f'shift\ncd {shlex.quote(str(Path.cwd()))}\nexec {ssh} "$@"\n'
            (folder / "rsh").write_bytes(os.fsencode(script))
            yield folder

    def _call(
        self,
        command: Sequence[str],
        on_line: OnLine | None,
        *,
        output: IO[bytes] | None = None,
        cwd: Path | None = None,
    ) -> None:
        """Run ssh or rsync. What follows "Error: " in its messages is the cause of a failure."""
        latest, cause = deque[str](maxlen=_LINES_REPEATED if on_line else _LINES_KEPT), list[str]()
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output or subprocess.PIPE,
            stderr=subprocess.PIPE if output else subprocess.STDOUT,
            cwd=cwd,
            errors="replace",
        ) as process:
            try:
                for line in map(str.rstrip, process.stderr or process.stdout or ()):
                    if cause or line.startswith("Error: "):
                        cause.append(line.removeprefix("Error: "))
                    elif line:
                        latest.append(line)
                        if on_line:
                            on_line(line)
                status = process.wait()
            finally:
                process.terminate()
        if status:
            raise DeviceError(self._failure(command[0], status, [*latest], cause))

    def _failure(self, program: str, status: int, latest: list[str], cause: list[str]) -> str:
        said, again = "\n".join(latest), "Once that is fixed, the same command carries on."
        if status == _SSH_FAILED:
            return f"The connection to {self.host} failed.\n{said}\n{again}"
        if cause:
            return f"{self.host}: " + "\n".join(cause)
        what = "Copying to or from" if program == "rsync" else "A command on"
        return f"{what} {self.host} failed, with status {status}.\n{said}\n{again}"
