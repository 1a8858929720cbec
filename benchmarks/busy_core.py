"""How long does a request take with the default threads, while another program keeps a core busy?

python benchmarks/busy_core.py FILE.gguf DATA
"""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import typer
from interleaving import in_turns, print_ratio

from edge_rec import Recommender
from edge_rec.core.machine import default_threads
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import held_out


def main(path: Path, data: str, users: int = 30, rounds: int = 5) -> None:
    histories = [case.history for case in held_out(load_dataset(data), "valid", 1 + users)]
    choices = {"one thread": 1, "a thread for each core": default_threads(), "the default": None}
    for load in ("idle", "a core busy"):
        with ExitStack() as running:
            if load != "idle":
                busy = running.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"]))
                running.callback(busy.kill)
            loaded = {
                name: running.enter_context(Recommender(path, threads=n))
                for name, n in choices.items()
            }
            seconds = in_turns({name: r.recommend for name, r in loaded.items()}, histories, rounds)
        print(f"With {load}:" if load != "idle" else "Idle:")
        for name in choices:
            print_ratio(seconds, name, "one thread")


if __name__ == "__main__":
    typer.run(main)
