"""Reads a file of candidates, and tells sampled negatives from a retriever's output."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from edge_rec.core.errors import UserError
from edge_rec.core.inputs import protect
from edge_rec.core.reading import read_json_lines, read_text
from edge_rec.data.dataset import Case, Dataset
from edge_rec.data.lcrec import as_id
from edge_rec.data.raw.ids import plain_id
from edge_rec.data.raw.list_cells import split_list

log = logging.getLogger(__name__)

_nfc = partial(unicodedata.normalize, "NFC")
_KEYS = ("negatives", "retrieved", "candidates", "items")
_TEXT_LINE = re.compile(
    r"""\(([^,()]+),[^()]*\)\s(.*)|"?([^\t]*?)"? *\t(.*)|"?([^\s,;:"]+)"?[\s,;:]+(.*)"""
)
"""The user comes first: as (user,target) in NCF's files, before a tab, or as the first word."""


def with_candidates_from(
    path: Path, cases: list[Case], dataset: Dataset, count: int | None = None
) -> list[Case]:
    """Give the cases their candidates from a file, and drop the cases that it has no line for.

    With a `count`, a case has that many: its targets and its line's first other items, as in
    LLMRank. Only the key "retrieved" then keeps the targets from being added.
    """
    listed, keys = _read_candidates(path)
    own_id = {_nfc(item): item for item in dataset.items}
    in_order = [
        (case, [own_id.get(item, item) for item in items])
        for case in cases
        if (items := listed.get(_nfc(case.id), listed.get(_nfc(case.user)))) is not None
    ]
    if count:
        adds = "retrieved" not in keys
        in_order = [(c, [*dict.fromkeys([*c.targets * adds, *i])][:count]) for c, i in in_order]
        keys = {"negatives" if adds else "retrieved"}
    found = [(case, set(items)) for case, items in in_order]
    if not found:
        raise UserError(
            f"No user in {path} has a target in {dataset.label}, whose ids look like "
            f"{cases[0].user!r}."
        )
    if len(found) < len(cases):
        log.warning(
            "%s has candidates for %d of %d users. Only those count.", path, len(found), len(cases)
        )
    _check_known(Counter(item for _, items in found for item in items), dataset, path)
    lacking = sum(items.isdisjoint(case.targets) for case, items in found)
    are_negatives = "negatives" in keys or (
        "retrieved" not in keys and _are_negatives(found, len(dataset.occurring))
    )
    if are_negatives and "negatives" not in keys:
        log.warning(
            "The lines of %s hold their targets no more often than by chance, so they are taken "
            'for negatives, and each target is added. For a retriever\'s, use the key "retrieved".',
            path,
        )
    elif lacking and not are_negatives:
        log.warning(
            "For %d users the target is not among the candidates. They are misses. For sampled "
            'negatives, use the key "negatives".',
            lacking,
        )
    return [
        replace(case, candidates=tuple(sorted(items.union(case.targets * are_negatives))))
        for case, items in found
    ]


def _check_known(counts: Counter[str], dataset: Dataset, path: Path) -> None:
    """Refuse many unknown candidates, since a target that has fewer rivals ranks higher."""
    if unknown := counts.keys() - set(dataset.items):
        said = f"{path} names {len(unknown):,} items that the dataset lacks"
        said += f", such as {min(unknown)!r}"
        if sum(counts[item] for item in unknown) > counts.total() / 2:
            raise UserError(f"{said}. Use the dataset's own ids, such as {dataset.items[0]!r}.")
        log.warning("%s.", said)


def _are_negatives(found: list[tuple[Case, set[str]]], catalogue: int) -> bool:
    """Tell whether lines hold their own targets no more often than they hold other users'."""
    held = sum(not items.isdisjoint(case.targets) for case, items in found)
    if not held or 2 * held >= len(found) or all(items == found[0][1] for _, items in found):
        return not held  # One set for all users is a shortlist, which nobody sampled.
    targets = Counter(target for case, _ in found for target in case.targets)
    own = sum(len(items.intersection(case.targets)) for case, items in found)
    by_others = (sum(targets[i] for _, items in found for i in items) - own) / (len(found) - 1)
    uniform = sum(len(items) * len(case.targets) for case, items in found) / catalogue
    expected = max(by_others, uniform)
    return held <= expected + 3 * math.sqrt(expected) + 1


def _read_candidates(path: Path) -> tuple[dict[str, list[str]], set[str]]:
    """Return each user's items, and the keys under which the file lists them."""
    protect(path)
    text, listed, keys = read_text(path), dict[str, list[str]](), set()
    lines = _json_lines(path) if re.match(r"\s*[\[{]", text) else _text_lines(path, text)
    for where, user, key, items in lines:
        if (user := _nfc(user)) in listed:
            raise UserError(f"{where}: user {user!r} already has a line. List all its items there.")
        listed[user] = [_nfc(as_id(item, where)) for item in items]
        keys.add(key)
    return listed, keys


def _json_lines(path: Path) -> Iterator[tuple[str, str, str, list[object]]]:
    for where, parsed in read_json_lines(path):
        line = {k.strip().lower(): v for k, v in parsed.items()} if isinstance(parsed, dict) else {}
        key = next((key for key in _KEYS if key in line), "")
        if "user" not in line or not isinstance(line.get(key), list):
            raise UserError(f'{where}: expected {{"user": "7", "candidates": ["3", "5"]}}.')
        yield where, as_id(line.get("case", line["user"]), where), key, line[key]


def _text_lines(path: Path, text: str) -> Iterator[tuple[str, str, str, list[object]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip("\t ,;") or line.startswith("sep="):
            continue
        where, found = f"{path}, line {number}", _TEXT_LINE.fullmatch(line.strip())
        user, rest = [part for part in found.groups() if part is not None] if found else ("", "")
        words = (word for cell in split_list(rest) or () for word in split_list(cell) or ())
        if not (items := [plain_id(word) or word for word in words]):
            raise UserError(f"{where}: expected a user, a tab, and items with spaces between them.")
        yield where, plain_id(user) or user, "", [*items]
