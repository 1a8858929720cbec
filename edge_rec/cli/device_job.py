"""edge-rec device-job and device-ship, which only `run --on` calls, over ssh."""

import json
import os
import signal
import sys
import threading
from pathlib import Path


def command(name: str, manifest: str, requests: int = 0, rebuild: bool = False) -> None:
    """Measure the files that a workstation has sent."""
    from edge_rec.study.device_job import run_job

    signal.signal(signal.SIGHUP, lambda *_: sys.exit(1))
    threading.Thread(target=_stop_with_the_connection, daemon=True).start()
    print(json.dumps({"failed": run_job(name, manifest, requests, rebuild)}))


def ship(sha256: str, name: str, study_id: str) -> None:
    """Put a file that a workstation has sent where a server can load it."""
    from edge_rec.remote.device import FILES
    from edge_rec.remote.shipped import put

    print(json.dumps({"file": str(put(Path(FILES, sha256), name, study_id))}))


def _stop_with_the_connection() -> None:
    """Without a terminal, sshd tells of a closed connection only by ending the standard input."""
    while os.read(0, 1):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)
