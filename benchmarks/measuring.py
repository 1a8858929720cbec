"""Running one `edge-rec` command in a fresh process, for the benchmarks here."""

import json
import subprocess
import sys
import time
from typing import Any

_MEASURED = """
import atexit, sys
from edge_rec.cli.main import main
from edge_rec.core.machine import peak_rss_bytes
atexit.register(lambda: print(peak_rss_bytes()))
main(sys.argv[1:])
"""


def measure(*arguments: object) -> tuple[dict[str, Any], float, int]:
    """The command's JSON result, its seconds, and its peak resident bytes."""
    command = [sys.executable, "-c", _MEASURED, *map(str, arguments), "--json"]
    began = time.monotonic()
    result, peak = subprocess.check_output(command, text=True).splitlines()
    return json.loads(result), time.monotonic() - began, int(peak)
