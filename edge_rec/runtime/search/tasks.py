"""Search tasks, written so that several users' can share each pass of the model.

A task is a generator. It yields the tokens that it needs scored, and is sent their scores.
"""

from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.engines.base import Engine, Scores


class Step(NamedTuple):
    """The nodes that a task still needs, and the arguments of `Engine.extend`."""

    needed: list[int]
    tokens: list[int]
    parents: list[int]
    counts: Ints
    wanted: Ints


T = TypeVar("T")
SearchTask = Generator[Step, tuple[int, Scores], T]
"""It is sent the node of the step's first token, and the scores."""


def run_batched(
    engine: Engine, tasks: Sequence[SearchTask[T]], held: Sequence[int] = ()
) -> list[T]:
    """Run the tasks to their ends in step, and return their results. The `held` nodes stay."""
    results: dict[int, T] = {}
    replies: dict[int, tuple[int, Scores] | None] = dict.fromkeys(range(len(tasks)))
    while True:
        steps: dict[int, Step] = {}
        for number, reply in replies.items():
            try:
                steps[number] = tasks[number].send(reply) if reply else next(tasks[number])
            except StopIteration as ended:
                results[number] = ended.value
        if not steps:
            return [results[number] for number in range(len(tasks))]
        needed, tokens, parents, counts, wanted = zip(*steps.values(), strict=True)
        engine.keep([*held, *_joined(needed)])
        node, first, replies = engine.next_node, 0, {}
        scores = engine.extend(
            _joined(tokens), _joined(parents), np.concatenate(counts), np.concatenate(wanted)
        )
        for number, step in steps.items():
            replies[number] = node, scores[first : first + len(step.wanted)]
            node, first = node + len(step.tokens), first + len(step.wanted)


def _joined(lists: Sequence[list[int]]) -> list[int]:
    return lists[0] if len(lists) == 1 else [number for numbers in lists for number in numbers]
