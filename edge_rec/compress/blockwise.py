"""The methods without gradients: a dense checkpoint in, a smaller one out, a block at a time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from edge_rec.checkpoint.checkpoint import TABLES, Checkpoint
from edge_rec.checkpoint.resume import Resume, save_tensors
from edge_rec.checkpoint.tensor_cache import TensorCache
from edge_rec.compress.blocks import factor_block
from edge_rec.compress.calibration import Activations
from edge_rec.compress.methods.anchored import anchor_block
from edge_rec.compress.methods.narrow import narrow_block, narrowed_config
from edge_rec.compress.options import CompressOptions
from edge_rec.compress.ranks import Shapes, choose_ranks, least_ranks, parameters, share_budget
from edge_rec.compress.sensitivity import losses_by_rank
from edge_rec.compress.tables import factor_tables, table_rank
from edge_rec.core import progress
from edge_rec.core.families import LINEARS
from edge_rec.core.writing import write_json
from edge_rec.prompts.prompter import Prompter
from edge_rec.train.examples import Example

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """The shape of the smaller model."""

    config: Any
    ranks: dict[str, int]
    layer_parameters: int


def linear_shapes(checkpoint: Checkpoint) -> Shapes:
    blocks = range(checkpoint.config.num_hidden_layers)
    names = [f"model.layers.{index}.{linear}" for index in blocks for linear in LINEARS]
    stored = {name: checkpoint.shapes[f"{name}.weight"] for name in names}
    return {name: (shape[0], shape[1]) for name, shape in stored.items()}


class BlockwiseCompression:
    def __init__(
        self,
        checkpoint: Checkpoint,
        samples: list[Example],
        options: CompressOptions,
        resume: Resume,
        tensor_cache: TensorCache,
    ) -> None:
        self._checkpoint, self._samples, self._options = checkpoint, samples, options
        self._resume, self._streams = resume, dict[str, Activations]()
        self._tensor_cache = tensor_cache.of(
            checkpoint.digest, [sample.tokens for sample in samples]
        )
        self._hidden, self._facts = resume.load() or ({}, {"blocks": 0})
        self.plan = self._plan()

    def _plan(self) -> Plan:
        checkpoint, options = self._checkpoint, self._options
        shapes, budget = linear_shapes(checkpoint), (options.keep, options.rank_multiple)
        if options.method == "narrow":
            config = narrowed_config(checkpoint, *budget)
            return Plan(
                config, {}, parameters(linear_shapes(replace(checkpoint, config=config)), {})
            )
        tables = {}
        if options.keep_tables:
            tables[TABLES] = table_rank(checkpoint, options.keep_tables, options.rank_multiple)
        if "ranks" in self._facts:
            ranks = self._facts["ranks"]
        elif options.method in ("anchored", "distill"):
            least_ranks(shapes, *budget)  # Refuses a budget before the measuring, not after.
            measure = partial(losses_by_rank, checkpoint, self._samples, self._tensor_cache)
            losses = self._tensor_cache.of("losses").get(measure)
            ranks = share_budget(shapes, {n: loss.tolist() for n, loss in losses.items()}, *budget)
        else:
            ranks = choose_ranks(shapes, *budget)
        return Plan(checkpoint.config, ranks | tables, parameters(shapes, ranks))

    def write(
        self, folder: Path, prompter: Prompter, deliver: Callable[[Path, Path], object]
    ) -> None:
        """Write the weights and their config. `deliver` moves or copies a finished block's file."""
        checkpoint, blocks = self._checkpoint, self._reduce_blocks()
        names = [name for name in checkpoint.shapes if not name.startswith("model.layers.")]
        rest = {name: checkpoint.weights.stored(name) for name in names}
        if rank := self.plan.ranks.get(TABLES):
            rest |= factor_tables(checkpoint, prompter, self._streams["dense"], rank)
        files = weight_names(len(blocks), factored=bool(self.plan.ranks))
        save_tensors(rest, folder / files[-1], format="pt")
        self.plan.config.save_pretrained(folder)
        if not self.plan.ranks:
            homes = {n: files[-1 if n in rest else int(n.split(".")[2])] for n in checkpoint.shapes}
            write_json(
                folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes}
            )
        for block, name in zip(blocks, files, strict=False):
            deliver(block, folder / name)

    def _reduce_blocks(self) -> list[Path]:
        """Each block that is not done yet. Returns the files of all, in the resume folder."""
        resume, streams, method = self._resume, self._streams, self._options.method
        if self._samples:
            streams["dense"] = Activations(self._samples, self._checkpoint)
        if method not in ("svd", "whiten"):
            streams["compressed"] = streams["dense"].fork()
        count = self._checkpoint.config.num_hidden_layers
        files = [resume.folder / f"block-{index:03}.safetensors" for index in range(count)]
        done = self._restore(files)
        with progress.task(f"Compressing by {method}", count - done, "blocks") as update:
            for index in range(done, count):
                tensors = self._reduce(index).state_dict(prefix=f"model.layers.{index}.")
                resume.keep_file(files[index].name, tensors, format="pt")
                del tensors
                hidden = {f"{n}/{i}": h for n, s in streams.items() for i, h in enumerate(s.hidden)}
                resume.save(hidden, {"blocks": index + 1, "ranks": self.plan.ranks})
                update(index + 1 - done, "")
        return files

    def _reduce(self, index: int) -> nn.Module:
        """One block, with the streams moved past it."""
        checkpoint, method, tensor_cache = (
            self._checkpoint,
            self._options.method,
            self._tensor_cache.of(index),
        )
        dense, compressed = self._streams.get("dense"), self._streams.get("compressed")
        named = {name: self.plan.ranks.get(f"model.layers.{index}.{name}") for name in LINEARS}
        ranks, block = {name: r for name, r in named.items() if r}, checkpoint.block(index)
        if method == "svd":
            if dense:  # For the head's factors.
                dense.advance(block)
            factor_block(block, ranks, None, None, tensor_cache)
        elif method in ("whiten", "od-llm"):
            assert dense
            factor_block(
                block, ranks, dense.advance_for_grams(block, tensor_cache), compressed, tensor_cache
            )
        else:
            assert dense and compressed
            original = checkpoint.block(index)
            if method == "narrow":
                narrow_block(
                    original, block, checkpoint.config, self.plan.config, dense, compressed
                )
            else:
                anchor_block(original, block, ranks, dense, compressed)
            dense.advance(original)
        if compressed:
            compressed.advance(block)
        return block

    def _restore(self, files: list[Path]) -> int:
        """Move the activations to where a stopped run had them. Returns the blocks it had done."""
        done: int = self._facts["blocks"]
        if not done or not all(file.exists() for file in files[:done]):
            return 0
        for name, stream in self._streams.items():
            stream.hidden = [self._hidden.pop(f"{name}/{n}") for n in range(len(stream.hidden))]
        log.info("Resuming after block %d of %d from %s.", done, len(files), self._resume.folder)
        return done


def weight_names(blocks: int, *, factored: bool) -> list[str]:
    """A file for each block, and one for the rest.

    Factors have names of their own: transformers would load them, with random dense layers.
    """
    if factored:
        return [
            f"factored-{part}.safetensors" for part in (*map("{:03}".format, range(blocks)), "rest")
        ]
    return [f"model-{n:05}-of-{blocks + 1:05}.safetensors" for n in range(1, blocks + 2)]
