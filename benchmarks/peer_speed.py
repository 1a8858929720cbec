"""How fast is a request here, and in transformers, CTranslate2 and ONNX Runtime?

    pip install -e ".[peers]"
    python benchmarks/peer_speed.py CHECKPOINT DATA out/peer [MORE.gguf...]

The checkpoint is a trained Llama over atomic or semantic items. Every row has its vocabulary
trimmed alike, and one thread, since in one process the engines' thread pools slow each other down.
"""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated

import numpy as np
import torch
import typer
from interleaving import History, Paths, check_alike, in_turns, print_ratio, top_paths
from onnx_peer import OnnxEngine, write_models
from peers import CTranslate2Peer, TransformersPeer, trimmed_model

from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.compress.compress import compress
from edge_rec.compress.options import CompressOptions
from edge_rec.convert.convert import convert
from edge_rec.convert.options import ConvertOptions
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import held_out
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.engines.base import START
from edge_rec.runtime.files.bundle import read_prompter
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import EngineName, ServingOptions
from edge_rec.runtime.search.searcher import Searcher

Ranker = Callable[[History], Paths]


def searcher_of(path: Path, engine: EngineName) -> Searcher:
    file = read_gguf(path)
    return Searcher(file, read_prompter(file), ServingOptions(engine, threads=1))


def main(
    source: str,
    data: str,
    folder: Path,
    more: Annotated[list[Path] | None, typer.Argument()] = None,
    users: int = 100,
    rounds: int = 5,
) -> None:
    dataset, dense, threads = load_dataset(data), open_checkpoint(source), 1
    histories = [case.history for case in held_out(dataset, "valid", 1 + users)]
    torch.set_num_threads(threads)
    logging.disable(logging.INFO)  # ONNX Runtime's quantizer turns every library's log on.
    if not (folder / "half").exists():
        compress(dense, dataset, folder / "half", prompt=PromptOptions(), options=CompressOptions())

    def file_of(name: str, quant: str, **more: str) -> Path:
        if not (path := folder / f"{'-'.join([name, quant, *more.values()])}.gguf").exists():
            checkpoint = dense if name == "dense" else open_checkpoint(str(folder / name))
            options = ConvertOptions().replace(quant=quant, trim_vocab=True, **more)
            convert(checkpoint, dataset, path, prompt=PromptOptions(), options=options)
        return path

    def ours(path: Path, engine: EngineName) -> Ranker:
        return partial(top_paths, searcher_of(path, engine))

    exact = searcher_of(file_of("dense", "f32"), "ggml")
    prompter, config = exact.prompter, dense.tokenizer.inner
    special = {config.bos_token_id, config.eos_token_id, config.unk_token_id} - {None}
    rows = np.union1d(prompter_for(dense, dataset, PromptOptions()).used_tokens, [*special])
    if not (folder / "int4.onnx").exists():
        write_models(dense, rows, folder)

    def onnx(precision: str) -> Ranker:
        searcher = searcher_of(file_of("half", "q4_0"), "ggml")
        searcher.engine.close()
        searcher.engine = OnnxEngine(
            folder / f"{precision}.onnx", dense, searcher.engine.capacity, threads
        )
        if prompter.pieces.opening:
            searcher.engine.follow(prompter.pieces.opening, START, np.empty(0, np.int64))
        return partial(top_paths, searcher)

    model = trimmed_model(dense, rows)
    reference, stock = partial(top_paths, exact), TransformersPeer(model, prompter)
    check_alike("ggml, transformers and ONNX Runtime", histories[:2], reference, stock, onnx("f32"))
    rankers: dict[str, Ranker] = {
        "transformers f32": stock,
        "CTranslate2 int8": CTranslate2Peer(
            trimmed_model(dense, rows), prompter, folder / "ct2", threads
        ),
        "ONNX Runtime f32": onnx("f32"),
        "ONNX Runtime int8": onnx("int8"),
        "ONNX Runtime 4-bit": onnx("int4"),
        "dense bf16, ggml": ours(file_of("dense", "bf16"), "ggml"),
        "dense q8_0, ggml": ours(file_of("dense", "q8_0"), "ggml"),
        "dense q4_0 by GPTQ, llama": ours(file_of("dense", "q4_0", rounding="gptq"), "llama"),
        "dense q4_0 by GPTQ, ggml": ours(file_of("dense", "q4_0", rounding="gptq"), "ggml"),
        "od-llm 0.5 q4_0, ggml": ours(file_of("half", "q4_0"), "ggml"),
        **{path.stem[:40]: ours(path, "ggml") for path in more or []},
    }
    lists: dict[str, dict[History, Paths]] = {name: {} for name in rankers}

    def noting(name: str, history: History) -> None:
        lists[name][history] = rankers[name](history)

    seconds = in_turns(
        {name: partial(noting, name) for name in rankers}, histories, rounds, threads
    )
    true = {history: reference(history) for history in histories}
    lengths = (len(prompter.prompt(prompter.catalog.numbers(h)).tokens) for h in histories)
    print(f"Prompts have {fmean(lengths):.0f} tokens, and answers {prompter.longest_path}.")
    for name in rankers:
        overlap = fmean(
            len(true[h].keys() & lists[name][h].keys()) / len(true[h]) for h in histories
        )
        print(f"overlap {overlap:4.0%}  ", end="")
        print_ratio(seconds, name, "transformers f32")
    print_ratio(seconds, "od-llm 0.5 q4_0, ggml", "dense q4_0 by GPTQ, llama")


if __name__ == "__main__":
    typer.run(main)
