"""What does the repeat term gain in a shop, and what does it cost a request?

    python benchmarks/repeat_term.py MODEL.gguf DATA RUN...

For each run of `eval` on the test target, this gives NDCG@10 on the targets that are in the user's
history, and on the others. It then times a history of 2,000 items with and without the term.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

import numpy as np
import typer
from interleaving import in_turns, ranking_of

from edge_rec.data.sources import load_dataset
from edge_rec.data.split import held_out
from edge_rec.evaluation.runs.folder import read_run
from edge_rec.evaluation.runs.records import items_of
from edge_rec.runtime.files.bundle import read_bundle
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.searcher import Searcher

_GAINS = 1 / np.log2(np.arange(2, 12))
_HISTORY, _REQUESTS, _ROUNDS = 2000, 500, 5


def ndcg(items: Sequence[str | None], targets: set[str]) -> float:
    found = sum(gain for gain, item in zip(_GAINS, items, strict=False) if item in targets)
    return float(found / _GAINS[: len(targets)].sum())


def main(model: Path, data: str, runs: list[Path]) -> None:
    cases = held_out(load_dataset(data), "test")
    for folder in runs:
        lines = read_run(folder).lines
        for name, kind in (("repeat", set.intersection), ("new", set.difference)):
            targets = {case.id: kind({*case.targets}, case.history) for case in cases}
            gains = [ndcg(items_of(lines[id]), own) for id, own in targets.items() if own]
            print(f"{folder.name}: {name} targets {fmean(gains):.4f}, {len(gains):,} users")

    bundle = read_bundle(file := read_gguf(model))
    prompter = bundle.prompter
    serving, rng = ServingOptions(engine="ggml", threads=1), np.random.default_rng(0)
    histories = rng.choice(prompter.catalog.ids, (1 + _REQUESTS, _HISTORY)).tolist()
    fits = {"with": bundle.fit, "without": replace(bundle.fit, repeats=None)}
    rankers = {
        name: partial(ranking_of, Searcher(file, prompter, fit, serving))
        for name, fit in fits.items()
    }
    seconds = in_turns(rankers, histories, _ROUNDS, 1)
    for name, rounds in seconds.items():
        print(f"{name} the term: {1000 * median(rounds):.2f} ms for {_HISTORY:,} random items")


if __name__ == "__main__":
    typer.run(main)
