"""Check that a dataset is another export of a model's own data, with the same item ids.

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
    """Refuse a dataset whose ids mean other items. `tokens` returns the model's token texts."""
    catalog = prompter.catalog
    shared = [item for item in dataset.items if item in catalog]
    conflict = (
        _overlap_conflict(catalog, dataset, shared, min(len(catalog.ids), len(dataset.items)))
        or _code_conflict(prompter, dataset, shared, tokens)
        or _title_conflict(catalog, dataset, shared)
    )
    if conflict:
        raise UserError(
            f"{dataset.label} does not match {model}: {conflict}.\n"
            "Pass an export with the same item ids (and the --index, if any) as it was built with."
        )


def _first_few(descriptions: Sequence[str]) -> str:
    return "; ".join(descriptions[:_NAMED])


def _overlap_conflict(catalog: Catalog, dataset: Dataset, shared: list[str], among: int) -> str:
    if len(shared) >= _LEAST_SHARED * among:
        return ""
    lacking = [repr(item) for item in dataset.items if item not in catalog]
    share = f"{len(shared):,} of its {len(dataset.items):,}"
    return f"the model knows only {share} items, and not {_first_few(lacking)}"


def _code_conflict(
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
    return f"{len(other):,} items have other codes: {_first_few(other)}" if other else ""


def _title_conflict(catalog: Catalog, dataset: Dataset, shared: list[str]) -> str:
    pairs = ((i, dataset.titles.get(i), catalog.titles[catalog.number_of[i]]) for i in shared)
    titled = [(item, new, old) for item, new, old in pairs if new and old]
    changed = [(item, new, old) for item, new, old in titled if new.casefold() != old.casefold()]
    vacated = {old for _, _, old in changed}
    moved = [each for each in changed if each[1] in vacated]
    named = _first_few(
        [f"{i!r} is {new[:60]!r} here and {old[:60]!r} there" for i, new, old in moved or changed]
    )
    # Edits hardly ever give items each other's titles, but a shift of the ids does.
    if len(changed) > _MOST_RETITLED * len(titled) or len(moved) > max(1, len(changed) / 2):
        return f"{len(changed):,} items have other titles: {named}"
    if changed:
        log.warning("%d items have other titles than in the model: %s.", len(changed), named)
    return "" if 2 * len(titled) > len(shared) else _popularity_conflict(catalog, dataset, shared)


def _popularity_conflict(catalog: Catalog, dataset: Dataset, shared: list[str]) -> str:
    """Describe how the items' popularity differs, which is the only evidence without titles."""
    counts = training_counts(dataset)
    new = np.array([counts[item] for item in shared])
    old = catalog.popularity[catalog.numbers(shared)]
    beyond_chance = all(side.var() > 3 * side.mean() for side in (new, old))
    if len(shared) < _FEWEST_TO_CORRELATE or not beyond_chance:
        # Nothing confirms the ids, and 0, 1, 2 and so on are in any larger catalogue too.
        return _overlap_conflict(catalog, dataset, shared, len(dataset.items))
    if np.corrcoef(np.log1p(new), np.log1p(old))[0, 1] >= _LEAST_CORRELATION:
        return ""
    furthest = (-abs(np.log1p(new) - np.log1p(old))).argsort()[:_NAMED]
    named = _first_few(
        [f"{shared[n]!r} has {new[n]:,} rows here and {old[n]:,} there" for n in furthest]
    )
    return f"its ids seem to mean other items: {named}"
