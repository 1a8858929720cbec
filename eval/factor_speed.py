"""How much smaller and faster are SVD factors than the dense model in stock llama.cpp?

    python eval/factor_speed.py DENSE.gguf FACTORED.gguf --data games

Two models would search different prefixes. So the dense model's searches are recorded on real
histories, and every contender is then given those same tokens, in turns, in this one process.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from operator import methodcaller
from pathlib import Path
from statistics import median

import typer

from edge_rec.core.machine import default_threads, describe
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import held_out
from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.bundle import read_bundle
from edge_rec.runtime.engine import Engine, Scores
from edge_rec.runtime.gguf_file import GgufFile, read_gguf
from edge_rec.runtime.options import Serving
from edge_rec.runtime.searcher import Searcher, open_engine

Request = list[Callable[[Engine], object]]


def record(searcher: Searcher, history: Sequence[str]) -> tuple[Request, int]:
    """The engine calls of one request, and how many tokens they add."""
    engine, calls = searcher.engine, Request()
    extend, keep = engine.extend, engine.keep

    def extending(tokens: list[int], parents: list[int], counts: Ints, wanted: Ints) -> Scores:
        calls.append(methodcaller("extend", tokens, parents, counts, wanted))
        return extend(tokens, parents, counts, wanted)

    def keeping(nodes: Sequence[int]) -> None:
        calls.append(methodcaller("keep", nodes))
        keep(nodes)

    vars(engine).update(extend=extending, keep=keeping)
    searcher.rank(history)
    del vars(engine)["extend"], vars(engine)["keep"]
    return calls, engine.next_node


def replay(engine: Engine, request: Request) -> float:
    began = time.perf_counter()
    for call in request:
        call(engine)
    return time.perf_counter() - began


def layer_bytes(file: GgufFile) -> int:
    return sum(tensor.size for name, tensor in file.tensors.items() if name.startswith("blk."))


def main(dense: Path, factored: Path, data: str = "games", users: int = 5, rounds: int = 3) -> None:
    files = read_gguf(dense), read_gguf(factored)
    bundles = [read_bundle(file) for file in files]
    if len({(bundle.fingerprint, bundle.provenance["quant"]) for bundle in bundles}) > 1:
        raise SystemExit("The files must have the same catalogue and the same quantization.")
    histories = [case.history for case in held_out(load_dataset(data), "valid", users)]
    with Searcher(files[0], bundles[0].prompter, Serving("llama")) as stock:
        requests, tokens = zip(*(record(stock, history) for history in histories), strict=True)
        with (
            closing(open_engine(files[0], stock.engine.capacity, "ggml")) as ours,
            closing(open_engine(files[1], stock.engine.capacity, "ggml")) as factors,
        ):
            engines = {"dense, llama": stock.engine, "dense, ggml": ours, "factors, ggml": factors}
            seconds = {name: [0.0] * rounds for name in engines}
            for engine in engines.values():
                replay(engine, requests[0])
            for turn in range(rounds):
                for request in requests:
                    for name in list(engines)[:: -1 if turn % 2 else 1]:
                        seconds[name][turn] += replay(engines[name], request)

    before, after = map(layer_bytes, files)
    print(f"{describe()['cpu']}, {default_threads()} threads, {bundles[0].provenance['quant']}")
    print(f"layers: {after:,} of {before:,} bytes ({after / before:.1%})")
    print(f"{users} requests of {sum(tokens) / users:.0f} tokens on average, {rounds} rounds")
    for name, taken in seconds.items():
        ratios = [a / b for a, b in zip(seconds["dense, llama"], taken, strict=True)]
        print(
            f"{name:14} {1000 * median(taken) / users:8.1f} ms a request  "
            f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    typer.run(main)
