"""How much do search's shortcuts save on titles?

    python benchmarks/shortcut_speed.py out/shortcuts

The plain beam reads the template's opening anew, takes one token a beam in each pass, and follows
every beam to its end. Both run SmolLM2-135M, untuned, on the titles of Games.
"""

from functools import partial
from pathlib import Path

import typer
from interleaving import check_alike, in_turns, print_ratio, share_outside_ggml, top_paths
from measuring import measure

from edge_rec.data.sources import load_dataset
from edge_rec.data.split import held_out
from edge_rec.runtime.files.bundle import read_prompter
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.searcher import Searcher


def plain_and_tuned(folder: Path, quant: str) -> list[Searcher]:
    if not (path := folder / f"{quant}.gguf").exists():
        flags = ("--data", "games", "--quant", quant, "--out", path)
        measure("convert", "HuggingFaceTB/SmolLM2-135M", *flags)
    prompter = read_prompter(file := read_gguf(path))
    return [Searcher(file, prompter, ServingOptions("ggml", shortcuts=on)) for on in (False, True)]


def main(folder: Path, users: int = 21, rounds: int = 3) -> None:
    histories = [case.history for case in held_out(load_dataset("games"), "valid", 1 + users)]
    rankers = (partial(top_paths, searcher) for searcher in plain_and_tuned(folder, "f32"))
    check_alike("the plain and the tuned beam", histories[:2], *rankers)
    plain, tuned = plain_and_tuned(folder, "q8_0")
    seconds = in_turns({"plain": plain.rank, "tuned": tuned.rank}, histories, rounds)
    for name in seconds:
        print_ratio(seconds, name, "plain")
    print(f"tuned: {share_outside_ggml(tuned, histories[:5]):.1%} of a request is outside ggml")


if __name__ == "__main__":
    typer.run(main)
