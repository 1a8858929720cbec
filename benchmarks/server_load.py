"""Does `serve` give the lists of `recommend` under load, with flat memory, and what does it add?

python benchmarks/server_load.py FILE.gguf DATA
"""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import psutil
import typer

from edge_rec import Recommender
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import held_out

_HISTORIES, _PARTS = 2000, 5


def ask(connection: HTTPConnection, history: tuple[str, ...]) -> list[str] | None:
    connection.request("POST", "/recommend", json.dumps({"history": history}).encode())
    response = connection.getresponse()
    answer = json.loads(response.read())
    return [item["id"] for item in answer["items"]] if response.status == 200 else None


def main(path: Path, data: str, requests: int = 100_000, clients: int = 8) -> None:
    histories = [case.history for case in held_out(load_dataset(data), "valid", _HISTORIES)]
    command = [sys.executable, "-m", "edge_rec", "serve", str(path), "--port", "0"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        Recommender(path) as direct,
    ):
        assert server.stderr
        port = int(re.findall(r":(\d+)", server.stderr.readline())[0])
        connection, wanted, inside, outside = HTTPConnection("127.0.0.1", port), [], [], []
        for history in histories:
            began = time.perf_counter()
            wanted.append([item.id for item in direct.recommend(history)])
            inside.append((middle := time.perf_counter()) - began)
            ask(connection, history)
            outside.append(time.perf_counter() - middle)
        print(
            f"One client, p50: {1000 * median(outside):.2f} ms over HTTP, "
            f"{1000 * median(inside):.2f} ms in Python"
        )

        def client(first: int) -> list[bool | None]:
            own, count = HTTPConnection("127.0.0.1", port), requests // clients // _PARTS
            numbers = [(first * count + n) % len(histories) for n in range(count)]
            answers = ((ask(own, histories[n]), wanted[n]) for n in numbers)
            return [None if found is None else found == own_list for found, own_list in answers]

        outcomes, memory, began = list[bool | None](), [], time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            for _ in range(_PARTS):
                outcomes += [each for part in pool.map(client, range(clients)) for each in part]
                memory.append(f"{psutil.Process(server.pid).memory_info().rss / 1e6:.1f}")
        rate = len(outcomes) / (time.perf_counter() - began)
        server.terminate()
    print(
        f"{len(outcomes):,} requests, {rate:.0f} a second: {outcomes.count(None)} errors, "
        f"{outcomes.count(False)} other lists"
    )
    print(f"Memory in MB, after each fifth: {', '.join(memory)}. Exit status {server.returncode}.")


if __name__ == "__main__":
    typer.run(main)
