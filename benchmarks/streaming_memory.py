"""Does the peak memory of `compress` and `convert` grow with the number of blocks?

    python benchmarks/streaming_memory.py out/streaming --blocks 2 --blocks 4

Each model has random weights, and LLaMA-7B's width and vocabulary. It needs 1.5 GB of disk a block.
"""

import shutil
from pathlib import Path
from typing import Annotated

import torch
import typer
from measuring import measure
from transformers import LlamaConfig, LlamaForCausalLM

from edge_rec.checkpoint.resume import save_tensors
from edge_rec.data.shop import generate_shop
from edge_rec.prompts.options import PromptOptions
from edge_rec.training.small_model.scratch import new_tokenizer


def write_random_checkpoint(folder: Path, blocks: int) -> None:
    """All blocks in one file, which is the hard case for a reader that maps it."""
    config = LlamaConfig(num_hidden_layers=blocks)  # The defaults are LLaMA-7B's.
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in LlamaForCausalLM(config).named_parameters()}
    torch.manual_seed(0)
    tensors = {
        name: (0.02 * torch.randn(shape) if len(shape) == 2 else torch.ones(shape)).half()
        for name, shape in shapes.items()
    }
    config.save_pretrained(folder)
    save_tensors(tensors, folder / "model.safetensors", format="pt")
    new_tokenizer(PromptOptions().completed("title"), generate_shop(), 1000).save_pretrained(folder)


def peak_of(*arguments: object) -> int:
    return measure(*arguments, "--data", "shop")[2]


def main(
    scratch: Path,
    blocks: Annotated[list[int], typer.Option()],
    method: str = "od-llm",
    keep: float = 0.5,
) -> None:
    peaks = {}
    for count in blocks:
        (folder := scratch / f"{count}-blocks").mkdir(parents=True)
        dense, factored, file = folder / "dense", folder / "factored", folder / "model.gguf"
        write_random_checkpoint(dense, count)
        options = ("--method", method, "--keep", keep, "--calibration", 8)
        peaks[count] = {
            "compress": peak_of("compress", dense, *options, "--out", factored),
            "convert dense": peak_of("convert", dense, "--quant", "q4_0", "--out", file),
            "convert factors": peak_of("convert", factored, "--quant", "q4_0", "--out", file),
        }
        shutil.rmtree(folder)
        for step, peak in peaks[count].items():
            growth = peak / peaks[blocks[0]][step] - 1
            print(f"{count} blocks, {step:16} {peak / 1e9:6.2f} GB  {growth:+.1%}", flush=True)


if __name__ == "__main__":
    typer.run(main)
