"""Does the memory of `recommend --stdin` stay flat over many requests?

    python benchmarks/serving_memory.py FILE.gguf --requests 100000

Histories are random, of 0 to 25 items. One line in 50 is bad, and one in 50 names an unknown item.
"""

import json
import random
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
import typer

from edge_rec.runtime.files.bundle import read_prompter
from edge_rec.runtime.files.gguf_file import read_gguf


def request(number: int, ids: Sequence[str], rng: random.Random) -> str:
    if number % 50 == 0:
        return f'{{"history": [{number}'
    history = rng.choices(ids, k=min(int(rng.expovariate(1 / 5)), 25))
    unknown = [f"no such thing {number}"] * (number % 50 == 1)
    return json.dumps({"history": history + unknown, "exclude_seen": rng.random() < 0.5})


def main(model: Path, requests: int = 100_000, engine: str = "ggml") -> None:
    ids, rng = read_prompter(read_gguf(model)).catalog.ids, random.Random(0)
    command = [sys.executable, "-m", "edge_rec", "recommend", str(model), "--stdin"]
    pipes = subprocess.PIPE
    with psutil.Popen([*command, "--engine", engine], stdin=pipes, stdout=pipes) as server:
        errors, began = 0, time.monotonic()
        for number in range(1, requests + 1):
            server.stdin.write(request(number, ids, rng).encode() + b"\n")
            server.stdin.flush()
            errors += "error" in json.loads(server.stdout.readline())
            if number % max(1, requests // 10) == 0 or number == 1000:
                resident, took = server.memory_info().rss / 1e6, time.monotonic() - began
                print(f"{number:7} requests {errors:5} errors {resident:7.1f} MB {took:5.0f} s")


if __name__ == "__main__":
    typer.run(main)
