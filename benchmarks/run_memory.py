"""Does the memory of `eval` grow with the users that it has done?

    python benchmarks/run_memory.py FILE.gguf --data games --out out/run

Every argument goes to `edge-rec eval`. The run folder must be new. Linux only.
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def main(arguments: list[str]) -> None:
    lines = Path(arguments[arguments.index("--out") + 1]) / "users.jsonl"
    command = [sys.executable, "-m", "edge_rec", "eval", *arguments]
    running, samples = psutil.Popen(command, stderr=subprocess.DEVNULL), []
    while running.poll() is None:
        with suppress(FileNotFoundError, psutil.NoSuchProcess, ValueError):
            serving = max(child.memory_info().rss for child in running.children())
            samples.append((lines.read_bytes().count(b"\n"), running.memory_info().rss, serving))
        time.sleep(5)
    for users, own, serving in [*samples[:: max(1, len(samples) // 5)], samples[-1]]:
        print(f"{users:7,} users: eval {own / 1e6:.1f} MB, serving {serving / 1e6:.1f} MB")


if __name__ == "__main__":
    main(sys.argv[1:])
