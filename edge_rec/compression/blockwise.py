"""Running a method's steps over a checkpoint, with one block in memory at a time."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from edge_rec.checkpoint.checkpoint import TABLES
from edge_rec.checkpoint.resume import replace_tensors, save_tensors
from edge_rec.compression.calibration import Activations
from edge_rec.compression.plan import BlockJob, CompressionJob, CompressionPlan, factored_plan
from edge_rec.compression.tables import factor_tables, table_rank
from edge_rec.core import progress
from edge_rec.core.families import LINEARS
from edge_rec.core.time_budget import TimeBudget
from edge_rec.core.writing import write_json
from edge_rec.prompts.prompter import Prompter

log = logging.getLogger(__name__)


class Reduction:
    def __init__(self, job: CompressionJob) -> None:
        self._checkpoint, self._resume = job.checkpoint, job.resume
        tokens = [sample.tokens for sample in job.samples]
        self._job = replace(job, tensor_cache=job.tensor_cache.of(job.checkpoint.digest, tokens))
        self._method = job.options.traits
        self._streams: dict[str, Activations] = {}
        self._hidden, self._facts = job.resume.load() or ({}, {"blocks": 0})
        self.plan = self._plan()

    def _plan(self) -> CompressionPlan:
        plan = factored_plan(self._checkpoint, self._facts.get("ranks", {}))
        if plan.ranks:
            return plan
        options, tables = self._job.options, {}
        if options.keep_tables:
            tables[TABLES] = table_rank(
                self._checkpoint, options.keep_tables, options.rank_multiple
            )
        for step in self._method.functions("plan"):
            plan = step(self._job, plan)
        return replace(plan, ranks=plan.ranks | tables)

    def write(
        self, folder: Path, prompter: Prompter, deliver: Callable[[Path, Path], object]
    ) -> None:
        """Write the weights and their config. `deliver` moves or copies a finished block's file."""
        if whole := self._method.functions("reduce_model"):
            self.plan = whole[0](self._job, self.plan, folder)
            return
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
            index = {"metadata": {}, "weight_map": homes}
            write_json(folder / "model.safetensors.index.json", index)
        for block, name in zip(blocks, files, strict=False):
            deliver(block, folder / name)

    def _reduce_blocks(self) -> list[Path]:
        """Compress each block that is not done yet, and return the files of all."""
        resume, streams, options = self._resume, self._streams, self._job.options
        if self._job.samples:
            whole = not self._method.refines
            streams["dense"] = Activations(self._job.samples, self._checkpoint, whole=whole)
        if self._method.corrects_drift:
            streams["compressed"] = streams["dense"].fork()
        count = self._checkpoint.config.num_hidden_layers
        files = [resume.folder / f"block-{index:03}.safetensors" for index in range(count)]
        done = self._restore(files)
        title, each_pass = f"Compressing by {options.method}", self._share_of_a_pass
        with progress.task(title, count - done, "blocks", each_pass=each_pass) as update:
            for index in range(done, count):
                share = self._job.budget.share(1 / (count - index))
                tensors = self._reduce(index, share).state_dict(prefix=f"model.layers.{index}.")
                replace_tensors(tensors, resume.place_for(files[index].name), format="pt")
                del tensors
                hidden = {
                    k: h for n, stream in streams.items() for k, h in stream.stored(n).items()
                }
                resume.save(hidden, {"blocks": index + 1, "ranks": self.plan.ranks})
                update(index + 1 - done, "")
        return files

    @property
    def _share_of_a_pass(self) -> float:
        """Return roughly the share of a block's work that one pass over the samples is."""
        return 1 / (1 + sum(step.passes + step.gram_sets for step in self._method.steps))

    def _reduce(self, index: int, budget: TimeBudget) -> nn.Module:
        """Return one compressed block, with the activations moved past it."""
        checkpoint = self._checkpoint
        ranks = {name: self.plan.ranks.get(f"model.layers.{index}.{name}") for name in LINEARS}
        job = BlockJob(
            whole=self._job,
            index=index,
            budget=budget,
            block=checkpoint.block(index),
            ranks={name: rank for name, rank in ranks.items() if rank},
            new_config=self.plan.config,
            dense=self._streams.get("dense"),
            compressed=self._streams.get("compressed"),
            tensor_cache=self._job.tensor_cache.of(index),
        )
        if job.dense and not self._method.calibrates:  # The head's factors need the last states.
            job.dense.advance(job.block)
        for step in self._method.functions("reduce_block"):
            step(job)
        return job.block

    def _restore(self, files: list[Path]) -> int:
        """Move the activations to where a stopped run had them. Returns the blocks it had done."""
        done: int = self._facts["blocks"]
        if not done or not all(file.exists() for file in files[:done]):
            return 0
        for name, stream in self._streams.items():
            stream.restore(self._hidden, name)
        log.info("Resuming after block %d of %d from %s.", done, len(files), self._resume.folder)
        return done


def weight_names(blocks: int, *, factored: bool) -> list[str]:
    """Return a file for each block, and one for the rest.

    Factors have names of their own: transformers would load them, with random dense layers.
    """
    if factored:
        parts = [*(f"{block:03}" for block in range(blocks)), "rest"]
        return [f"factored-{part}.safetensors" for part in parts]
    return [f"model-{n:05}-of-{blocks + 1:05}.safetensors" for n in range(1, blocks + 2)]
