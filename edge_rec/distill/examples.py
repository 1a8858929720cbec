"""Training examples and their batches."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from edge_rec.prompts.prompter import Prompt, Prompter

IGNORED = -100


@dataclass(frozen=True)
class Example:
    """A prompt with its answer. `labels` has the tokens that count, or IGNORED."""

    tokens: list[int]
    labels: list[int]
    items: list[int] = field(default_factory=list)
    """The catalogue numbers of the history and of the answer."""


def _example(prompter: Prompter, prompt: Prompt, target: int, *, everywhere: bool) -> Example:
    """Return a prompt with its answer. With `everywhere`, the history's tokens count too."""
    tokens = prompt.tokens + prompter.catalog.paths[target]
    skipped = len(prompter.pieces.opening if everywhere else prompt.tokens)
    return Example(tokens, [IGNORED] * skipped + tokens[skipped:], [*prompt.items, target])


def item_example(prompter: Prompter, history: Sequence[int], target: int, limit: int) -> Example:
    """Return an example of up to `limit` tokens. Items that stand as an answer would, count."""
    prompt = prompter.prompt(history, limit - len(prompter.catalog.paths[target]))
    return _example(prompter, prompt, target, everywhere=prompter.spec.answers_everywhere)


def answer_example(prompter: Prompter, history: Sequence[int], target: int) -> Example:
    """Return an example in which only the answer counts."""
    return _example(prompter, prompter.prompt(history), target, everywhere=False)


def list_example(prompter: Prompter, prompt: Prompt, items: Iterable[int]) -> Example:
    """Return an example whose answer has a title on each line, as far as the context allows."""
    answer = [token for item in items for token in prompter.catalog.paths[item]]
    answer = answer[: prompter.context - len(prompt.tokens)]
    return Example(prompt.tokens + answer, [IGNORED] * len(prompt.tokens) + answer)


def sequence_examples(
    prompter: Prompter, sequences: Iterable[Sequence[int]], rng: random.Random
) -> list[Example]:
    """Return one epoch: each sequence cut into examples in which every item counts."""
    examples = []
    for items in sequences:
        end = len(items) - 1
        if not prompter.spec.answers_everywhere and end > 1:
            # Only the last item stands where an answer does, so each gets its turn to be last.
            end = rng.randint(1, end)
        while end > 0:
            prompt = prompter.prompt(items[:end])
            examples.append(_example(prompter, prompt, items[end], everywhere=True))
            end -= len(prompt.items)
    return examples


def batches(examples: list[Example], tokens: int, rng: random.Random) -> list[list[Example]]:
    """Return shuffled batches of about `tokens` tokens, each of like lengths to save padding."""
    grouped: list[list[Example]] = [[]]
    for example in sorted(examples, key=lambda example: (len(example.tokens), rng.random())):
        if grouped[-1] and (len(grouped[-1]) + 1) * len(example.tokens) > tokens:
            grouped.append([])
        grouped[-1].append(example)
    rng.shuffle(grouped)
    return grouped


def as_tensors(batch: list[Example], device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """Return inputs and next-token labels, both (examples, length), padded on the right."""
    length = max(len(example.tokens) for example in batch)
    tokens = torch.tensor([e.tokens + [0] * (length - len(e.tokens)) for e in batch])
    labels = torch.tensor([e.labels + [IGNORED] * (length - len(e.labels)) for e in batch])
    return tokens[:, :-1].to(device), labels[:, 1:].to(device)
