"""Where do the time and the memory of a title request go, on a model of a billion parameters?

    python benchmarks/title_requests.py HuggingFaceTB/SmolLM2-1.7B games out/titles.gguf

Fitting catalogue scoring to such a model takes hours on a CPU, so the file gets synthetic priors,
which are all equal. Its lists mean nothing. Each engine serves histories of 20 whole titles in a
fresh process.
"""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import get_args

import numpy as np
import typer
from interleaving import ranking_of

from edge_rec.core.machine import peak_rss_bytes
from edge_rec.data.dataset import Dataset
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import held_out
from edge_rec.runtime.files.bundle import read_bundle
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import EngineName, ServingOptions
from edge_rec.runtime.search.searcher import Searcher
from edge_rec.scoring.fit import ScoringFit


def write_file(source: str, dataset: Dataset, path: Path) -> None:
    # A serving process imports this script too, and torch would add to its memory.
    from edge_rec.checkpoint.checkpoint import prompter_for
    from edge_rec.checkpoint.opening import open_checkpoint
    from edge_rec.conversion.convert import contents_of
    from edge_rec.conversion.options import ConvertOptions
    from edge_rec.conversion.write.writer import write_gguf
    from edge_rec.prompts.options import PromptOptions
    from edge_rec.runtime.files.bundle import Bundle

    checkpoint = open_checkpoint(source)
    prompter = prompter_for(checkpoint, dataset, PromptOptions().replace(item_format="title"))
    fit = ScoringFit(0.5, np.ones_like(prompter.catalog.paths.tokens))
    contents = contents_of(checkpoint, Bundle(prompter, "", {"source": source}, fit))
    write_gguf(contents, dataset, path, ConvertOptions(quant="q4_0"))


def serve(path: Path, engine: EngineName, threads: int, histories: list[tuple[str, ...]]) -> str:
    file = read_gguf(path)
    serving = ServingOptions(engine=engine, threads=threads, scoring="catalogue")
    bundle = read_bundle(file, checked=False)
    searcher = Searcher(file, bundle.prompter, bundle.fit, serving)
    began = time.perf_counter()
    rankings = [ranking_of(searcher, history) for history in histories]
    prompts = sum(ranking.prompt_seconds for ranking in rankings)
    searches, peak = time.perf_counter() - began - prompts, peak_rss_bytes()
    return (
        f"{engine}: prompts of {[len(ranking.prompt.tokens) for ranking in rankings]} tokens, and "
        f"searches of {[ranking.found.tokens for ranking in rankings]}. The search takes "
        f"{searches / prompts:.2f}x the prompt's {prompts / len(rankings):.1f} s. Peak memory is "
        f"{peak / 1e6:,.0f} MB, {peak / path.stat().st_size:.2f}x the file."
    )


def main(source: str, data: str, path: Path, users: int = 10, threads: int = 1) -> None:
    dataset = load_dataset(data)
    if not path.exists():
        write_file(source, dataset, path)
    histories = [c.history for c in held_out(dataset, "valid") if len(c.history) >= 20][:users]
    for engine in get_args(EngineName) if histories else ():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(serve, path, engine, threads, histories).result(), flush=True)


if __name__ == "__main__":
    typer.run(main)
