"""How much faster is a request than transformers' beam search?

    python benchmarks/peer_speed.py out/peer

The model is SmolLM2-135M with Instruments' codes added, under a template of LC-Rec's size. The
codes' rows are random, which changes what it recommends and not how long that takes.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer
from interleaving import (
    Contender,
    History,
    Paths,
    check_alike,
    in_turns,
    matmuls_alone,
    print_ratio,
    share_outside_ggml,
    top_paths,
)

from edge_rec.checkpoint.metadata import CheckpointMetadata
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.compress.compress import compress
from edge_rec.compress.options import CompressOptions
from edge_rec.convert.convert import convert
from edge_rec.convert.options import ConvertOptions, Quant
from edge_rec.core.machine import default_threads
from edge_rec.data.dataset import Dataset
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import held_out
from edge_rec.prompts.items import code_tokens, fingerprint
from edge_rec.prompts.options import PromptOptions
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.spec import PromptSpec
from edge_rec.runtime.files.bundle import read_prompter
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import EngineName, ServingOptions
from edge_rec.runtime.search.searcher import Searcher

TEMPLATE = (
    "Here is a task for a shop's assistant, who answers with the code of one item and nothing "
    "more.\n\n### Task:\nA customer has bought these items, oldest first: {history}. Which item "
    "is the customer likely to buy next?\n\n### Answer:"
)
SPEC = PromptSpec("semantic", TEMPLATE, ", ", "")


def write_checkpoints(dataset: Dataset, folder: Path) -> None:
    base = open_checkpoint("HuggingFaceTB/SmolLM2-135M")
    model, known = base.model(), base.config.vocab_size
    torch.manual_seed(0)
    model.resize_token_embeddings(
        base.tokenizer.add_tokens(code_tokens(dataset, "semantic")), None, False
    )
    table = model.get_input_embeddings().weight.data
    table[known:] = table[torch.randperm(known)[: len(table) - known]]
    model.save_pretrained(folder / "dense")
    base.tokenizer.inner.save_pretrained(folder / "dense")
    CheckpointMetadata(SPEC, fingerprint(dataset, SPEC), provenance=base.provenance).write(
        folder / "dense"
    )
    dense = open_checkpoint(str(folder / "dense"))
    compress(
        dense,
        dataset,
        folder / "half",
        prompt=PromptOptions(),
        options=CompressOptions(method="svd"),
    )


class Peer:
    """transformers' `generate`, held to the catalogue."""

    def __init__(self, model: Any, prompter: Prompter) -> None:
        self._model, self._prompter = model, prompter
        self._following: dict[tuple[int, ...], set[int]] = {}
        for path in map(prompter.catalog.paths.__getitem__, range(len(prompter.catalog.ids))):
            for depth, token in enumerate(path):
                self._following.setdefault(tuple(path[:depth]), set()).add(token)

    @torch.inference_mode()
    def __call__(self, history: History) -> Paths:
        prompt = self._prompter.prompt(self._prompter.catalog.numbers(history)).tokens
        found = self._model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            num_beams=ServingOptions.beams,
            num_return_sequences=ServingOptions.k,
            max_new_tokens=self._prompter.longest_path,
            length_penalty=0,
            prefix_allowed_tokens_fn=lambda _, ids: [
                *self._following[(*ids[len(prompt) :].tolist(),)]
            ],
            return_dict_in_generate=True,
            output_scores=True,
            pad_token_id=0,
        )
        paths = map(tuple, found.sequences[:, len(prompt) :].tolist())
        return dict(zip(paths, found.sequences_scores.tolist(), strict=True))


def main(folder: Path, users: int = 12, rounds: int = 3) -> None:
    dataset = load_dataset("instruments")
    histories = [case.history for case in held_out(dataset, "valid", 1 + users)]
    if not (folder / "half").exists():
        write_checkpoints(dataset, folder)
    torch.set_num_threads(default_threads())

    def serve(name: str, quant: Quant, engine: EngineName, *changes: str) -> Searcher:
        options = ConvertOptions(
            quant=quant, trim_vocab="trimmed" in changes, merge="merged" in changes
        )
        if not (path := folder / f"{'-'.join([name, quant, *changes])}.gguf").exists():
            checkpoint = open_checkpoint(str(folder / name))
            convert(checkpoint, dataset, path, prompt=PromptOptions(), options=options)
        file = read_gguf(path)
        return Searcher(file, read_prompter(file), ServingOptions(engine))

    with serve("dense", "f32", "llama") as stock, serve("dense", "f32", "ggml") as ours:
        peer = Peer(open_checkpoint(str(folder / "dense")).model(), stock.prompter)
        rankers = (partial(top_paths, searcher) for searcher in (stock, ours))
        check_alike("transformers and both engines", histories[:3], peer, *rankers)
    with (
        serve("half", "f32", "llama", "trimmed", "merged") as stock,
        serve("half", "f32", "ggml", "trimmed") as ours,
    ):
        rankers = (partial(top_paths, searcher) for searcher in (stock, ours))
        check_alike("the factors and their product in llama.cpp", histories[:3], *rankers)

    stock_name, half_name = "dense q4_0 trimmed, llama", "keep 0.5 q4_0 trimmed, ggml"
    searchers = {
        "dense q8_0, llama": serve("dense", "q8_0", "llama"),
        "dense q8_0, ggml": serve("dense", "q8_0", "ggml"),
        stock_name: serve("dense", "q4_0", "llama", "trimmed"),
        "dense q4_0 trimmed, ggml": serve("dense", "q4_0", "ggml", "trimmed"),
        half_name: serve("half", "q4_0", "ggml", "trimmed"),
    }
    on_ggml = {name: s for name, s in searchers.items() if s.engine.name == "ggml"}
    floors = {f"matmuls of {name}": matmuls_alone(s, histories) for name, s in on_ggml.items()}
    contenders: dict[str, Contender] = {"transformers": peer}
    contenders |= {name: searcher.rank for name, searcher in searchers.items()} | floors
    seconds = in_turns(contenders, histories, rounds)
    for name in contenders:
        print_ratio(seconds, name, "transformers")
    for dense in (stock_name, "dense q4_0 trimmed, ggml"):
        print_ratio(seconds, half_name, dense)
    others = [case.history for case in held_out(dataset, "valid", 2 * users)[users:]]
    for name, searcher in on_ggml.items():
        print(f"{name}: {share_outside_ggml(searcher, others):.1%} of a request is outside ggml")


if __name__ == "__main__":
    typer.run(main)
