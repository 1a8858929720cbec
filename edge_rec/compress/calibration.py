"""Calibration samples, and their activations as they pass from block to block."""

import copy
import logging
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import sample_order, training_examples
from edge_rec.prompts.prompter import Prompter

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 200
_BATCH_TOKENS = 1024


def calibration_samples(
    prompter: Prompter, dataset: Dataset, count: int, seed: int
) -> list[list[int]]:
    """Prompts with their answers, of up to 200 tokens, from the training part alone."""
    sequences = training_examples(dataset)
    if not sequences:
        raise UserError(f"No user of {dataset.label} has two training items to calibrate on.")
    if len(sequences) < count:
        log.warning("Only %d users can give a calibration sample, not %d.", len(sequences), count)
    samples = []
    # Reversed, so that these are not the very users whom `eval --users` takes first.
    for user in sample_order(list(sequences), seed)[::-1][:count]:
        *history, answer = prompter.catalog.numbers(sequences[user])
        path = prompter.catalog.paths[answer]
        samples.append(prompter.prompt(history, SAMPLE_TOKENS - len(path)).tokens + path)
    return samples


class _SeenEnough(Exception):
    """Ends a forward pass at the last layer whose input is wanted."""


class Activations:
    """The hidden states of all samples at the entrance of a block."""

    def __init__(self, samples: list[list[int]], embedding: Tensor, rotary: Any) -> None:
        groups: list[list[list[int]]] = [[]]
        for sample in sorted(samples, key=len):
            if groups[-1] and (len(groups[-1]) + 1) * len(sample) > _BATCH_TOKENS:
                groups.append([])
            groups[-1].append(sample)
        self.tokens = sum(map(len, samples))
        self.hidden: list[Tensor] = []
        self._real, self._positions = [], []
        for group in groups:
            # Attention is causal, so padding on the right changes nothing before it.
            length = len(group[-1])
            hidden = embedding[torch.tensor([s + [0] * (length - len(s)) for s in group])]
            steps = torch.arange(length)[None]
            self.hidden.append(hidden)
            self._real.append(steps < torch.tensor([len(sample) for sample in group])[:, None])
            self._positions.append(rotary(hidden, steps))

    def fork(self) -> "Activations":
        """A second stream that goes its own way from here."""
        forked = copy.copy(self)
        forked.hidden = list(self.hidden)
        return forked

    def advance(self, block: nn.Module, watched: list[str]) -> dict[str, Tensor]:
        """Move on through `block`. Returns XXᵀ/tokens of the inputs of the `watched` layers."""
        return self._run(block, watched, stop=False)

    def gram(self, block: nn.Module, layer: str) -> Tensor:
        """XXᵀ/tokens of one layer's input, running no more of `block` than that takes."""
        return self._run(block, [layer], stop=True)[layer]

    def _run(self, block: nn.Module, watched: list[str], *, stop: bool) -> dict[str, Tensor]:
        names = {block.get_submodule(name): name for name in watched}
        grams: dict[str, Tensor] = {}

        def accumulate(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            x = inputs[0][self._real[batch]].double()
            if names[module] not in grams:
                grams[names[module]] = x.new_zeros(x.shape[1], x.shape[1])
            grams[names[module]].addmm_(x.T, x, alpha=1 / self.tokens)
            if stop:
                raise _SeenEnough

        hooks = [module.register_forward_pre_hook(accumulate) for module in names]
        for batch, positions in enumerate(self._positions):
            with suppress(_SeenEnough):
                self.hidden[batch] = block(self.hidden[batch], position_embeddings=positions)
        for hook in hooks:
            hook.remove()
        return grams
