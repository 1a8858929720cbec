"""Builds the dataset of `--all-data`, whose training part includes the held-out targets."""

import logging
from dataclasses import replace
from itertools import chain, groupby

from edge_rec.core.reading import digest
from edge_rec.data.dataset import Case, Dataset, HeldOut, Split
from edge_rec.data.split import held_out

log = logging.getLogger(__name__)

ALL = "all"
_SAMPLED_TARGETS: dict[Split, int] = {"valid": 64, "test": 192}


def with_everything(dataset: Dataset) -> Dataset:
    """Move all targets into training. The validation cases stay, only to show that loss falls."""
    if dataset.held_out and dataset.held_out.is_by_date:
        log.warning(
            "From %s on, %s has only each user's first order, and no new item. To learn from the "
            "whole log, prepare it with --hold-out order.",
            *(dataset.held_out.by, dataset.label),
        )
    sequences = dict(dataset.sequences)
    splits = _SAMPLED_TARGETS if dataset.held_out else ()
    cases = chain(*(held_out(dataset, split) for split in splits))
    for (user, history), group in groupby(cases, lambda case: (case.user, case.history)):
        items = chain(history, *(case.targets for case in group))
        whole = tuple(item for item in items if item in dataset.occurring)
        own, trained = sequences.get(user, ()), dataset.sequences.get(user, ())
        # Targets name an item once, where a later history has each of its lines.
        is_longer = whole[: len(trained)] == trained and len(whole) >= len(own)
        if is_longer and set(own) <= set(whole):
            sequences[user] = whole
        elif own[: len(whole)] != whole:  # A given split's case need not go on from the sequence.
            sequences[f"{user}#{len(sequences)}"] = whole
    kept = HeldOut(ALL, {"valid": tuple(held_out(dataset, "valid")), "test": ()})
    return replace(dataset, sequences=sequences, held_out=kept)


def target_digest(case: Case) -> str:
    """Hash a target so that it is equal in a later export, but not for a repeat purchase."""
    return digest([case.user, case.history[-1], case.target])[:12]


def sampled_targets(dataset: Dataset) -> list[str]:
    """Return enough target hashes to detect an evaluation on a few percent of trained targets."""
    return [
        target_digest(case)
        for split, count in _SAMPLED_TARGETS.items()
        for case in held_out(dataset, split, count)
    ]
