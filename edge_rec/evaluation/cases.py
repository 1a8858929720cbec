"""Selects the cases that a protocol asks for, and gives them their candidates."""

import random
from collections.abc import Mapping
from dataclasses import replace

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Case, Dataset
from edge_rec.data.split import held_out
from edge_rec.evaluation.candidate_file import with_candidates_from
from edge_rec.evaluation.options import EvalProtocol


def cases_for(
    dataset: Dataset, protocol: EvalProtocol, answers: Mapping[str, int] | None = None
) -> list[Case]:
    """Return the protocol's cases. Targets with one number in `answers` count as one."""
    cases = _with_candidates(dataset, protocol)
    if protocol.reranks:
        cases = [_shuffled(case, protocol.seed) for case in cases]
    return [_with_distinct_targets(case, answers) for case in cases] if answers else cases


def _shuffled(case: Case, seed: int) -> Case:
    shown = case.candidates or ()
    order = random.Random(f"{seed}:{case.id}:order").sample(shown, len(shown))
    return replace(case, candidates=tuple(order)) if shown else case


def _with_distinct_targets(case: Case, answers: Mapping[str, int]) -> Case:
    first_with: dict[object, str] = {}
    for target in case.targets:
        first_with.setdefault(answers.get(target, target), target)
    return replace(case, more_targets=tuple(first_with.values())[1:])


def _with_candidates(dataset: Dataset, protocol: EvalProtocol) -> list[Case]:
    if path := protocol.candidates_file:
        every = held_out(dataset, protocol.split, None, protocol.seed)
        listed = with_candidates_from(path, every, dataset, protocol.candidate_count)
        return listed[: protocol.users]
    cases = held_out(dataset, protocol.split, protocol.users, protocol.seed)
    if not isinstance(count := protocol.candidates, int):
        return cases
    pool = [item for item in dataset.items if item in dataset.occurring]
    if count > len(pool):
        raise UserError(
            f"--candidates {count} is more than the {len(pool):,} items of {dataset.label}."
        )
    return [_with_sampled(case, pool, count - 1, protocol.seed) for case in cases]


def _with_sampled(case: Case, pool: list[str], count: int, seed: int) -> Case:
    """Add `count` negatives, drawn uniformly from the items outside the history and targets."""
    barred = {*case.history, *case.targets}
    drawn = random.Random(f"{seed}:{case.id}").sample(pool, min(len(pool), count + len(barred)))
    others = [item for item in drawn if item not in barred][:count]
    return replace(case, candidates=tuple(sorted([*others, *case.targets])))
