"""Start-up, memory and latency with the titles of Games, and with ten times as many.

    python benchmarks/catalogue_scale.py out/catalogue

The added titles are synthetic: the start of one real title and the end of another.
"""

import random
from dataclasses import replace
from pathlib import Path
from statistics import median

import typer
from interleaving import in_turns, print_ratio
from measuring import measure

from edge_rec.data.dataset import Dataset
from edge_rec.data.lcrec import write_copy
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import held_out
from edge_rec.runtime.engines.ggml_layout import read_layout
from edge_rec.runtime.files.bundle import read_prompter
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.searcher import Searcher


def enlarged(dataset: Dataset, times: int) -> Dataset:
    rng, titles = random.Random(0), dict(dataset.titles)
    words = [title.split() for title in titles.values()]
    while len(titles) < times * len(words):
        start, end = rng.sample(words, 2)
        titles[f"made-{len(titles)}"] = " ".join(start[: len(start) // 2] + end[len(end) // 2 :])
    return replace(dataset, titles=titles, descriptions={}, codes={}, synthetic=times > 1)


def main(folder: Path, quant: str = "q4_0", users: int = 12, rounds: int = 3) -> None:
    games = load_dataset("games").with_texts()
    histories = [case.history for case in held_out(games, "valid", 1 + users)]
    searchers = {}
    for times in (1, 10):
        if not (path := folder / f"{times}x-{quant}.gguf").exists():
            (data := folder / f"{times}x").mkdir(parents=True, exist_ok=True)
            write_copy(enlarged(games, times), data)
            flags = ("--data", data, "--quant", quant, "--out", path)
            measure("convert", "HuggingFaceTB/SmolLM2-135M", *flags)
        prompter = read_prompter(file := read_gguf(path))
        name = f"{len(prompter.catalog.ids):,} titles"
        searchers[name] = Searcher(file, prompter, ServingOptions("ggml"))
        layout, cells = read_layout(file), searchers[name].engine.capacity.tokens
        # llama.cpp touches all of its cache. Ours costs only what is used, which is left in.
        for engine, cache in {
            "llama": 4 * cells * layout.blocks * layout.kv_width,
            "ggml": 0,
        }.items():
            # With no history it loads the model, and answers without running it.
            _, loading, _ = measure("recommend", path, "--engine", engine)
            starts = [measure("recommend", path, *h, "--engine", engine) for h in histories[:3]]
            peak = max(peak for _, _, peak in starts)
            print(
                f"{name}, {engine}: loaded in {loading:.2f} s, "
                f"first answer in {median(seconds for _, seconds, _ in starts):.2f} s, "
                f"peak {peak / 1e6:.0f} MB, {(peak - cache - path.stat().st_size) / 1e6:.0f} MB "
                "beyond file and cache"
            )
    seconds = in_turns({name: s.rank for name, s in searchers.items()}, histories, rounds)
    for name in seconds:
        print_ratio(seconds, name, next(iter(seconds)))


if __name__ == "__main__":
    typer.run(main)
