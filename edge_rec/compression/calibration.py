"""Calibration samples, and their activations as they pass from block to block."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.device import as_float64, float64_device
from edge_rec.checkpoint.tensor_cache import TensorCache, Tensors
from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.core.families import LINEAR_GROUPS
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import sample_order, training_examples
from edge_rec.distill.answers import Answers, BatchScorer
from edge_rec.distill.examples import IGNORED, Example, as_tensors, item_example
from edge_rec.prompts.prompter import Prompter

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 200
BATCH_TOKENS = 1024
BAND = 256
"""A Gram matrix is summed this many rows at a time."""
FIRST_OF_GROUP = {name: next(iter(group)) for group in LINEAR_GROUPS for name in group}
"""This maps each linear layer to the first one with the same input."""


def calibration_samples(
    prompter: Prompter, dataset: Dataset, count: int, seed: int, least_tokens: int = 0
) -> list[Example]:
    """Return prompts with their answers, of up to 200 tokens, from the training part alone.

    If `count` samples hold fewer than `least_tokens`, more are taken.
    """
    sequences = training_examples(dataset)
    if not sequences:
        raise UserError(f"No user of {dataset.label} has two training items to calibrate on.")
    if len(sequences) < count:
        log.warning("Only %d users can give a calibration sample, not %d.", len(sequences), count)
    samples, tokens = list[Example](), 0
    # Reversed, so that these are not the very users whom `eval --users` takes first.
    for user in sample_order(list(sequences), seed)[::-1]:
        if len(samples) >= count and tokens >= least_tokens:
            break
        *history, answer = prompter.catalog.numbers(sequences[user])
        samples.append(item_example(prompter, history, answer, SAMPLE_TOKENS))
        tokens += len(samples[-1].tokens)
    return samples


def labelled_for(answers: Answers, samples: list[Example]) -> list[Example]:
    """Return the samples with labels only where the catalogue's scoring reads the model."""
    return [_labelled_at_forks(sample, answers) for sample in samples] if answers.forks else samples


def _labelled_at_forks(sample: Example, answers: Answers) -> Example:
    scored = [False, *answers.positions([sample]).counted[0].tolist()]
    labels = [label if at else IGNORED for label, at in zip(sample.labels, scored, strict=True)]
    return replace(sample, labels=labels)


class _SeenEnough(Exception):
    """This ends a forward pass at the last layer whose input is wanted."""


class Activations:
    """This holds the hidden states of all samples at the entrance of a block."""

    def __init__(self, samples: list[Example], checkpoint: Checkpoint) -> None:
        groups: list[list[Example]] = [[]]
        for sample in sorted(samples, key=lambda sample: len(sample.tokens)):
            if groups[-1] and (len(groups[-1]) + 1) * len(sample.tokens) > BATCH_TOKENS:
                groups.append([])
            groups[-1].append(sample)
        self._samples = [sample for group in groups for sample in group]
        self.tokens = sum(len(sample.tokens) for sample in samples)
        self.hidden: list[Tensor] = []
        self.real: list[Tensor] = []
        self.counted: list[Tensor] = []
        """For each batch, these mark the tokens that are no padding, and those before an item's."""
        self.positions = []
        embedding, rotary, device = checkpoint.embedding(), checkpoint.rotary(), checkpoint.device
        for group in groups:
            # Attention is causal, so padding on the right changes nothing before it.
            length = len(group[-1].tokens)
            tokens = _padded([sample.tokens for sample in group], length)
            self.hidden.append(embedding(tokens.clamp(min=0).to(device)))
            self.real.append(tokens != IGNORED)
            self.counted.append(_padded([s.labels[1:] for s in group], length) != IGNORED)
            self.positions.append(rotary(self.hidden[-1], torch.arange(length)[None].to(device)))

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
        return torch.cat([h[at] for h, at in zip(self.hidden, self.counted, strict=True)])

    def log_probabilities(
        self, logits: Tensor, answers: Answers, rows: Tensor | slice = slice(None)
    ) -> Tensor:
        """Return the distributions that rank items, from the logits of `before_items()[rows]`."""
        counted = as_tensors(self._samples)[1] != IGNORED
        logits = BatchScorer(answers).for_batch(self._samples, counted, rows=rows)(logits)
        return as_float64(logits).log_softmax(1)  # Some divergences are tiny.

    def inputs_before_items(self, block: nn.Module, module: str) -> Tensor:
        """Return one module's inputs at those same places."""
        passes = zip(self.inputs(block, [module]), self.counted, self.real, strict=True)
        return torch.cat([seen[module][at[real]] for seen, at, real in passes])

    def advance(self, block: nn.Module) -> None:
        for _ in self._passes(block, [], stop=False):
            pass

    def advance_for_grams(self, block: nn.Module, tensor_cache: TensorCache) -> Tensors:
        """Move on through `block`. Returns XXᵀ/tokens of each input, under its FIRST_OF_GROUP."""

        def compute() -> Tensors:
            grams = self._grams(block, list(dict.fromkeys(FIRST_OF_GROUP.values())), stop=False)
            return grams | self.stored("hidden")

        found = tensor_cache.of("grams").get(compute)
        self.restore(found, "hidden")
        return {
            name: gram.to(float64_device(self.hidden[0].device)) for name, gram in found.items()
        }

    def gram(self, block: nn.Module, layer: str) -> Tensor:
        """Return XXᵀ/tokens of one layer's input, running no more of `block` than that takes."""
        return self._grams(block, [layer], stop=True)[layer]

    def inputs(self, block: nn.Module, modules: list[str]) -> Iterator[Tensors]:
        """Yield each batch's inputs (tokens, n) of modules named in the order that they run."""
        return self._passes(block, modules, stop=True)

    def _grams(self, block: nn.Module, layers: list[str], *, stop: bool) -> Tensors:
        grams: Tensors = {}
        for inputs in self._passes(block, layers, stop=stop):
            for name, x in inputs.items():
                x = as_float64(x)
                if name not in grams:
                    grams[name] = x.new_zeros(x.shape[1], x.shape[1])
                for rows, later in _upper_bands(x.shape[1]):
                    grams[name][rows, later].addmm_(x.T[rows], x[:, later], alpha=1 / self.tokens)
        for gram in grams.values():
            for rows, _ in _upper_bands(len(gram)):
                gram[rows.stop :, rows] = gram[rows, rows.stop :].T
        return grams

    def _passes(self, block: nn.Module, watched: list[str], *, stop: bool) -> Iterator[Tensors]:
        seen: Tensors = {}

        def watcher(name: str) -> Callable[[nn.Module, tuple[Tensor, ...]], None]:
            def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
                seen[name] = inputs[0][self.real[batch]]
                if stop and name == watched[-1]:
                    raise _SeenEnough

            return note

        for batch, positions in enumerate(self.positions):
            hooks = [block.get_submodule(n).register_forward_pre_hook(watcher(n)) for n in watched]
            with suppress(_SeenEnough):
                self.hidden[batch] = block(self.hidden[batch], position_embeddings=positions)
            for hook in hooks:
                hook.remove()
            progress.advance(1 / len(self.hidden))
            yield seen


def _upper_bands(size: int) -> list[tuple[slice, slice]]:
    """Return rows and columns that cover a symmetric matrix's upper half, for half the work."""
    return [(slice(at, at + BAND), slice(at, None)) for at in range(0, size, BAND)]


def _padded(rows: list[list[int]], length: int) -> Tensor:
    return torch.tensor([row + [IGNORED] * (length - len(row)) for row in rows])
