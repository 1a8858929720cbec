"""Calibration samples, and their activations as they pass from block to block."""

import copy
import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.device import as_float64, float64_device
from edge_rec.checkpoint.tensor_cache import TensorCache, Tensors
from edge_rec.compression.batches import Batch, packed_batches
from edge_rec.compression.blocks import block_outputs, sublayers
from edge_rec.compression.grams import GramSum
from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.core.families import LINEAR_GROUPS
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import SAMPLE_TOKENS, calibration_sequences
from edge_rec.distill.answers import Answers, BatchScorer
from edge_rec.distill.examples import IGNORED, Example, as_tensors, item_example, list_example
from edge_rec.prompts.catalog import Catalog
from edge_rec.prompts.prompter import Prompter

log = logging.getLogger(__name__)

FIRST_OF_GROUP = {name: next(iter(group)) for group in LINEAR_GROUPS for name in group}
"""Maps each linear layer to the first one with the same input, which names their Gram matrix."""
DOWN, DOWN_OUTPUT = "mlp.down_proj", "mlp.down_proj output"
WHITENING_GRAMS = FIRST_OF_GROUP | {DOWN: DOWN_OUTPUT}
"""The Gram matrix by which each layer is whitened. The widest input's is not needed."""


def calibration_samples(
    prompter: Prompter,
    dataset: Dataset,
    count: int,
    seed: int,
    least_tokens: int = 0,
    *,
    list_length: int = 0,
) -> list[Example]:
    """Return prompts with their answers, of up to 200 tokens, from the training part alone.

    If `count` samples hold fewer than `least_tokens`, more are taken. With a `list_length`, the
    answer is a list of that many titles, and only the prompt is limited.
    """
    sequences = calibration_sequences(dataset, seed)
    if not sequences:
        raise UserError(f"No user of {dataset.label} has two training items to calibrate on.")
    if len(sequences) < count:
        log.warning("Only %d users can give a calibration sample, not %d.", len(sequences), count)
    samples, tokens, rng = list[Example](), 0, np.random.default_rng(seed)
    for items in sequences:
        if len(samples) >= count and tokens >= least_tokens:
            break
        *history, answer = prompter.catalog.numbers(items)
        if list_length:
            listed = _filled_with_popular(prompter.catalog, [answer, history[-1]], list_length, rng)
            samples.append(list_example(prompter, prompter.prompt(history, SAMPLE_TOKENS), listed))
        else:
            samples.append(item_example(prompter, history, answer, SAMPLE_TOKENS))
        tokens += len(samples[-1].tokens)
    return samples


def _filled_with_popular(
    catalog: Catalog, items: list[int], length: int, rng: np.random.Generator
) -> list[int]:
    """Return `items` and others, drawn by their squared counts, as top-K lists favour them."""
    drawn = np.argsort(rng.exponential(size=len(catalog.ids)) / catalog.weights**2)[:length]
    return [*dict.fromkeys(items + drawn.tolist())][:length]


def labelled_for(answers: Answers, samples: list[Example]) -> list[Example]:
    """Return the samples with labels only where the catalogue's scoring reads the model."""
    return [_labelled_at_forks(sample, answers) for sample in samples] if answers.forks else samples


def _labelled_at_forks(sample: Example, answers: Answers) -> Example:
    scored = [False, *answers.positions([sample]).counted[0].tolist()]
    labels = [label if at else IGNORED for label, at in zip(sample.labels, scored, strict=True)]
    return replace(sample, labels=labels)


class Activations:
    """The hidden states of all samples at the entrance of a block, as in `batches.py`."""

    def __init__(
        self, samples: list[Example], checkpoint: Checkpoint, *, whole: bool = True
    ) -> None:
        self.batches = packed_batches(samples, checkpoint.rotary(), checkpoint.device, whole=whole)
        self._samples = [sample for batch in self.batches for sample in batch.samples]
        self.tokens = sum(batch.counts.sum().item() for batch in self.batches)
        embedding = checkpoint.embedding()
        self.hidden: list[Tensor] = [embedding(batch.tokens) for batch in self.batches]

    def fork(self) -> "Activations":
        """Return a second stream that goes its own way from here."""
        forked = copy.copy(self)
        forked.hidden = list(self.hidden)
        return forked

    def stored(self, name: str) -> Tensors:
        return {f"{name}/{batch}": hidden for batch, hidden in enumerate(self.hidden)}

    def restore(self, tensors: Tensors, name: str) -> None:
        """Take what `stored` returned out of `tensors`."""
        self.hidden = [tensors.pop(f"{name}/{n}").to(h.device) for n, h in enumerate(self.hidden)]

    def before_items(self) -> Tensor:
        """Return the (tokens, width) hidden states from which an item's token is predicted."""
        return torch.cat([self.hidden[n][batch.scored] for n, batch in enumerate(self.batches)])

    def log_probabilities(
        self, logits: Tensor, answers: Answers, rows: Tensor | slice = slice(None)
    ) -> Tensor:
        """Return the distributions that rank items, from the logits of `before_items()[rows]`."""
        counted = as_tensors(self._samples)[1] != IGNORED
        logits = BatchScorer(answers).for_batch(self._samples, counted, rows=rows)(logits)
        return as_float64(logits).log_softmax(1)  # Some divergences are tiny.

    def passing(self, share: float = 1) -> Iterator[tuple[int, Batch]]:
        """Yield each batch with its index, and count them together as that `share` of a pass."""
        for numbered in enumerate(self.batches):
            yield numbered
            progress.advance(share / len(self.batches))

    def advance(self, block: nn.Module) -> None:
        for n, batch in self.passing():
            self.hidden[n] = block_outputs(block, self.hidden[n], batch)

    def inputs(self, block: nn.Module, layer: str) -> Iterator[tuple[Tensor, Batch]]:
        """Yield each batch's inputs of one layer, running no more of `block` than that takes."""
        for n, batch in self.passing():
            yield next(x for name, x in self._run(block, n) if name == layer), batch

    def advance_for_grams(
        self, block: nn.Module, names: Collection[str], tensor_cache: TensorCache
    ) -> Tensors:
        """Move on through `block`. Return XXᵀ/tokens of the activations with those `names`."""

        def compute() -> Tensors:
            sums: dict[str, GramSum] = {}
            for n, batch in self.passing():
                for name, x in self._run(block, n):
                    if name in names or tensor_cache.folder:  # Another variant may want the rest.
                        sums[name] = sums.get(name) or GramSum(x.shape[1], x)
                        sums[name].add_activations(x, (batch.counts / self.tokens).sqrt())
            return {name: sums.pop(name).total() for name in [*sums]} | self.stored("hidden")

        found = tensor_cache.of("grams").get(compute)
        self.restore(found, "hidden")
        return {name: found[name].to(float64_device(self.hidden[0].device)) for name in names}

    def _run(self, block: nn.Module, n: int) -> Iterator[tuple[str, Tensor]]:
        """Yield batch n's activations by name. The batch has moved on once all are taken."""
        hidden = self.hidden[n]
        for sublayer in sublayers(block):
            yield sublayer.first[0], (inputs := sublayer.before(hidden))
            yield sublayer.last, (mixed := sublayer.mix(inputs, self.batches[n]))
            hidden = hidden + sublayer.after(outputs := sublayer.project(mixed))
        bias: Any = block.get_submodule(DOWN).bias
        yield DOWN_OUTPUT, outputs if bias is None else outputs - bias
        self.hidden[n] = hidden
