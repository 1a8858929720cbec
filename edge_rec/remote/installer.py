"""Installs edge-rec's dependencies on a device. The device's own Python runs this as a script.

It imports only the standard library, and runs in ~/.edge-rec with the requirements as arguments.
It carries on if the connection drops, since compiling takes many minutes on a small board.
"""

import fcntl
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

CHECK_PYTHON = "import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))"
"""Only these versions have wheels of all that constraints.txt names."""
_VENV, _WHEELS, _LAUNCHER = Path("venv"), Path("wheels"), Path("bin/edge-rec")
_REQUIREMENTS, _CONSTRAINTS = Path("requirements.txt"), Path("constraints.txt")
_PYTHON, _INSTALLED, _UNFINISHED = _VENV / "bin/python", _VENV / "installed", _VENV / "unfinished"
_BYTES_FOR_A_COMPILER, _BYTES_RESERVED = 450_000_000, 400_000_000


def _say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"{text}\n".encode())


def _succeeds(*command: str | Path, settings: Mapping[str, str] | None = None) -> bool:
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**(settings or {}), **os.environ},
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            if not line.startswith("Requirement already satisfied"):
                _say(line.rstrip())
    return process.returncode == 0


def _venv_has(module: str) -> bool:
    code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return _PYTHON.exists() and _succeeds(_PYTHON, "-I", "-c", code)


def _venv_is_usable() -> bool:
    return not _UNFINISHED.exists() and _venv_has("pip") and _succeeds(_PYTHON, "-c", CHECK_PYTHON)


def _build_settings() -> dict[str, str]:
    """Return the environment in which llama-cpp-python compiles within this machine's memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    jobs = min(os.cpu_count() or 1, (memory - _BYTES_RESERVED) // _BYTES_FOR_A_COMPILER)
    include = f"-DCMAKE_PROJECT_INCLUDE={Path(__file__).with_name('llama.cmake').absolute()}"
    return {
        # This is split at spaces. Without the file, the build only takes longer.
        "CMAKE_ARGS": "-DLLAVA_BUILD=OFF" + f" {include}" * (len(include.split()) == 1),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(max(1, jobs)),
        "TMPDIR": "/var/tmp",  # Raspberry Pi OS keeps /tmp in memory.
    }


def _install() -> None:
    """Make a virtual environment unless there is a whole one, and install into it."""
    if not _venv_is_usable():
        shutil.rmtree(_VENV, ignore_errors=True)
        _VENV.mkdir()
        _UNFINISHED.touch()
        if not _succeeds(sys.executable, "-m", "venv", _VENV):
            sys.exit("Error: Python cannot make a virtual environment: apt install python3-venv")
        _UNFINISHED.unlink()
    offline = any(_WHEELS.glob("*.whl"))
    if not offline and not _venv_has("llama_cpp"):
        if not shutil.which("c++"):
            sys.exit(
                "Error: llama-cpp-python is compiled there, and it has no C++ compiler.\n"
                "Raspberry Pi OS: sudo apt install build-essential\nmacOS: xcode-select --install"
            )
        _say("Compiling llama-cpp-python takes many minutes, and is done once.")
    source = ("--no-index", "--find-links", str(_WHEELS)) if offline else ("--prefer-binary",)
    pip = (str(_PYTHON), "-I", "-m", "pip", "install", "--disable-pip-version-check", *source)
    _UNFINISHED.touch()
    succeeded = _succeeds(*pip, "-r", _REQUIREMENTS, settings=_build_settings())
    os.sync()
    _UNFINISHED.unlink()
    if not succeeded:
        sys.exit(
            f"Error: pip could not install what {_REQUIREMENTS.absolute()} lists. Without a "
            f"network, {_WHEELS.absolute()} needs wheels of the versions in {_CONSTRAINTS}. Copy "
            "both files to a like machine that is online, and there: "
            f"pip wheel -r {_REQUIREMENTS} --wheel-dir wheels"
        )


def _write_launcher(code: Path) -> None:
    python = shlex.quote(str(_PYTHON.absolute()))
    text = f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(code))} exec {python} -P -m edge_rec "$@"\n'
    if not _LAUNCHER.exists() or _LAUNCHER.read_bytes() != os.fsencode(text):
        _LAUNCHER.parent.mkdir(exist_ok=True)
        (draft := _LAUNCHER.with_name(".new")).write_bytes(os.fsencode(text))
        draft.chmod(0o700)
        draft.replace(_LAUNCHER)


def main(requirements: list[str]) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if sys.maxsize < 2**32:
        sys.exit("Error: Its Python is 32-bit. Install a 64-bit system.")
    code = Path(__file__).absolute().parents[2]
    listed = "".join(f"{line}\n" for line in (f"--constraint {_CONSTRAINTS}", *requirements))
    versions = Path(__file__).with_name(_CONSTRAINTS.name).read_text()
    wanted = listed + versions
    with Path("install.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("Waiting for an earlier install, which is still running.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        is_current = _INSTALLED.exists() and _INSTALLED.read_text() == wanted
        if not is_current or not _venv_is_usable():
            (code / "checked").unlink(missing_ok=True)
            _REQUIREMENTS.write_text(listed)
            _CONSTRAINTS.write_text(versions)
            _install()
            _INSTALLED.write_text(wanted)
        _write_launcher(code)


if __name__ == "__main__":
    main(sys.argv[1:])
