"""One request to a model of LLaMA-7B's shape at q4_0, dense and at keep 0.5.

    python benchmarks/peer_speed.py out/peer    # its prompt and catalogue are used
    python benchmarks/large_model_speed.py out/peer

The weights are random. It needs 6 GB of disk, and as much memory.
"""

from functools import cache, partial
from pathlib import Path

import numpy as np
import typer
from gguf import GGUFWriter
from interleaving import Contender, in_turns, matmuls_alone, print_ratio
from numpy.typing import NDArray
from transformers import LlamaConfig

from edge_rec.compression.ranks import choose_ranks
from edge_rec.conversion.options import ConvertOptions
from edge_rec.conversion.quantize.ggml_types import GgmlType
from edge_rec.conversion.quantize.rounding import quantize
from edge_rec.conversion.write.architecture import write_settings
from edge_rec.conversion.write.contents import Contents, LazyTensor
from edge_rec.conversion.write.writer import write_gguf
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import held_out
from edge_rec.runtime.files.bundle import read_bundle
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.searcher import Searcher

CONFIG = LlamaConfig()  # The defaults are LLaMA-7B's.
WIDTH, CHANNELS = CONFIG.hidden_size, CONFIG.intermediate_size
LAYERS = {f"attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
LAYERS |= {
    "ffn_gate": (CHANNELS, WIDTH),
    "ffn_up": (CHANNELS, WIDTH),
    "ffn_down": (WIDTH, CHANNELS),
}


@cache
def random_matrix(shape: tuple[int, int], kind: GgmlType) -> NDArray[np.uint8]:
    values = np.random.default_rng(0).standard_normal(shape, np.float32) / shape[1] ** 0.5
    return quantize("random", values, kind)


def tensors(ranks: dict[str, int]) -> list[LazyTensor]:
    matrices = {"token_embd.weight": (CONFIG.vocab_size, WIDTH)}
    matrices["output.weight"], norms = matrices["token_embd.weight"], ["output_norm"]
    for block in (f"blk.{index}" for index in range(CONFIG.num_hidden_layers)):
        norms += [f"{block}.attn_norm", f"{block}.ffn_norm"]
        for name, (m, n) in LAYERS.items():
            rank = ranks.get(name)
            parts = {"left": (m, rank), "right": (rank, n)} if rank else {"weight": (m, n)}
            matrices |= {f"{block}.{name}.{part}": shape for part, shape in parts.items()}
    planned = [
        LazyTensor(f"{n}.weight", (WIDTH,), lambda: np.ones(WIDTH, np.float32)) for n in norms
    ]
    for name, shape in matrices.items():
        kind = GgmlType.Q8_0 if name == "output.weight" else GgmlType.Q4_0
        planned.append(LazyTensor(name, shape, partial(random_matrix, shape, kind), as_is=kind))
    return planned


def settings(writer: GGUFWriter) -> None:
    write_settings(writer, CONFIG)
    writer.add_tokenizer_model("none")


def main(folder: Path, rounds: int = 2) -> None:
    dataset = load_dataset("instruments")
    bundle = read_bundle(read_gguf(folder / "dense-q4_0-trimmed.gguf"))
    histories = [case.history for case in held_out(dataset, "valid", 1)] * (1 + rounds)
    contenders: dict[str, Contender] = {}
    for name, ranks in {"dense": {}, "keep 0.5": choose_ranks(LAYERS, 0.5, 32)}.items():
        contents = Contents("llama", settings, tensors(ranks), bundle)
        write_gguf(contents, dataset, path := folder / "7b.gguf", ConvertOptions(quant="q4_0"))
        searcher = Searcher(read_gguf(path), bundle.prompter, ServingOptions("ggml"))
        size = path.stat().st_size
        path.unlink()
        contenders[name] = searcher.rank
        contenders[f"matmuls of {name}"] = matmuls_alone(searcher, histories)
        prompt = bundle.prompter.prompt(bundle.prompter.catalog.numbers(histories[0])).tokens
        print(f"{name}: {size / 1e9:.1f} GB, a prompt of {len(prompt)} tokens")
    seconds = in_turns(contenders, histories, rounds)
    for name in seconds:
        print_ratio(seconds, name, "dense")


if __name__ == "__main__":
    typer.run(main)
