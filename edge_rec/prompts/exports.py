"""Is a dataset another export of a model's own data, or do its ids mean other items?

Items come and go, and titles are edited. But if the ids were dealt anew, every figure would be
near zero with no error, so that is refused.
"""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import training_counts
from edge_rec.prompts.catalog import Catalog
from edge_rec.prompts.prompter import Prompter

log = logging.getLogger(__name__)

_LEAST_SHARED, _MOST_RETITLED, _LEAST_CORRELATION = 0.3, 0.2, 0.6
_FEWEST_TO_CORRELATE, _NAMED = 50, 3


def check_same_items(
    prompter: Prompter, dataset: Dataset, tokens: Callable[[], list[str]], model: object
) -> None:
    """`tokens` gives the text of each of the model's tokens, if it has them."""
    catalog = prompter.catalog
    shared = [item for item in dataset.items if item in catalog]
    conflict = (
        _too_few(catalog, dataset, shared, min(len(catalog.ids), len(dataset.items)))
        or _other_codes(prompter, dataset, shared, tokens)
        or _other_titles(catalog, dataset, shared)
    )
    if conflict:
        raise UserError(
            f"{dataset.label} does not match {model}: {conflict}.\n"
            "Pass an export with the same item ids (and the --index, if any) as it was built with."
        )


def _some(descriptions: Sequence[str]) -> str:
    return "; ".join(descriptions[:_NAMED])


def _too_few(catalog: Catalog, dataset: Dataset, shared: list[str], among: int) -> str:
    if len(shared) >= _LEAST_SHARED * among:
        return ""
    lacking = [repr(item) for item in dataset.items if item not in catalog]
    share = f"{len(shared):,} of its {len(dataset.items):,}"
    return f"the model knows only {share} items, and not {_some(lacking)}"


def _other_codes(
    prompter: Prompter, dataset: Dataset, shared: list[str], tokens: Callable[[], list[str]]
) -> str:
    catalog, spec = prompter.catalog, prompter.spec
    if spec.item_format != "semantic" or spec.own_codes or not (texts := tokens()):
        return ""
    added, end = set(catalog.added.tolist()), -len(prompter.pieces.terminator) or None
    codes = (
        (item, "".join(dataset.codes[item]), "".join(texts[t] for t in catalog.paths[number][:end]))
        for item, number in zip(shared, catalog.numbers(shared), strict=True)
        if item in dataset.codes and number not in added
    )
    other = [f"{item!r} is {new} here and {old} there" for item, new, old in codes if new != old]
    return f"{len(other):,} items have other codes: {_some(other)}" if other else ""


def _other_titles(catalog: Catalog, dataset: Dataset, shared: list[str]) -> str:
    pairs = ((i, dataset.titles.get(i), catalog.titles[catalog.number_of[i]]) for i in shared)
    titled = [(item, new, old) for item, new, old in pairs if new and old]
    changed = [(item, new, old) for item, new, old in titled if new.casefold() != old.casefold()]
    vacated = {old for _, _, old in changed}
    moved = [each for each in changed if each[1] in vacated]
    named = _some(
        [f"{i!r} is {new[:60]!r} here and {old[:60]!r} there" for i, new, old in moved or changed]
    )
    # Edits hardly ever give items each other's titles, but a shift of the ids does.
    if len(changed) > _MOST_RETITLED * len(titled) or len(moved) > max(1, len(changed) / 2):
        return f"{len(changed):,} items have other titles: {named}"
    if changed:
        log.warning("%d items have other titles than in the model: %s.", len(changed), named)
    return "" if 2 * len(titled) > len(shared) else _other_popularity(catalog, dataset, shared)


def _other_popularity(catalog: Catalog, dataset: Dataset, shared: list[str]) -> str:
    """Without titles, this is all there is to go by."""
    counts = training_counts(dataset)
    new, old = (
        np.array([counts[item] for item in shared]),
        catalog.popularity[catalog.numbers(shared)],
    )
    beyond_chance = all(side.var() > 3 * side.mean() for side in (new, old))
    if len(shared) < _FEWEST_TO_CORRELATE or not beyond_chance:
        # Nothing confirms the ids, and 0, 1, 2 and so on are in any larger catalogue too.
        return _too_few(catalog, dataset, shared, len(dataset.items))
    if np.corrcoef(np.log1p(new), np.log1p(old))[0, 1] >= _LEAST_CORRELATION:
        return ""
    furthest = (-abs(np.log1p(new) - np.log1p(old))).argsort()[:_NAMED]
    named = _some(
        [f"{shared[n]!r} has {new[n]:,} rows here and {old[n]:,} there" for n in furthest]
    )
    return f"its ids seem to mean other items: {named}"
