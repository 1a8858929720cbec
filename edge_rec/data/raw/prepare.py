"""`prepare`: a log, and perhaps an item file, in; a dataset folder out."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edge_rec.core.cache_key import cache_key
from edge_rec.core.errors import UserError
from edge_rec.core.reading import file_digest
from edge_rec.data.dataset import Dataset
from edge_rec.data.inspection import inspect
from edge_rec.data.lcrec import new_dataset, write_folder
from edge_rec.data.raw.item_file import ItemFile, read_item_file
from edge_rec.data.raw.log import Log, read_log
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.raw.table import DroppedRows
from edge_rec.data.raw.times import Ints
from edge_rec.data.split import SHORTEST

logger = logging.getLogger(__name__)

_LITTLE = 0.1
"""Advice is given if a step leaves less than this share of its rows."""


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Millions of objects are made and none is in a cycle, so looking for one only costs time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def prepare_key(source: Path, options: PrepareOptions) -> str:
    files = [file_digest(file) for file in (source, options.items) if file]
    return cache_key(__name__, options.model_dump(exclude={"items"}), files)


def prepare(source: Path, out: Path, options: PrepareOptions) -> dict[str, Any]:
    """Returns the dataset's inspection, with what was read and what was dropped."""
    drops, item_drops = DroppedRows(), DroppedRows()
    for given in filter(None, (source, options.items)):
        if given.resolve().parent == out.resolve() and given.suffix == ".json":
            raise UserError(f"{given} is inside --out, and could be overwritten. Move it first.")
    with new_dataset(out) as folder, _collector_paused():
        log = read_log(source, options, drops)
        _name_faults(source, drops)
        if log.times is None:
            logger.warning(
                "%s has no time column, so each user's items keep the file's order. If it has "
                "one, pass --time-column.",
                source,
            )
        listed = None
        if options.items:
            listed = read_item_file(options.items, set(log.item_ids), options, item_drops)
            _name_faults(options.items, item_drops)
            _check_item_file(listed, log, options.items)
        read = len(log.users) + drops.counts.total()
        rows = _select(log, listed, options, drops)
        dataset = _dataset(out.resolve().name, log, rows, listed)
        account = {
            "source": source.name,
            "format": log.format,
            "columns": log.columns | (listed.columns if listed else {}),
            "rows": read,
            "dropped": dict(+drops.counts),
            "faulty_lines": drops.lines,
            "item_file_dropped": dict(+item_drops.counts),
            "options": options.model_dump() | {"items": options.items and options.items.name},
        }
        write_folder(dataset, folder, account)
        inspection = inspect(dataset)
    if index := next(out.glob("*.index.json"), None):
        logger.warning(
            "%s is older than this dataset. If the log or a flag changed, remake it.", index
        )
    return inspection | account


def account_of(result: dict[str, Any]) -> list[str]:
    """What `prepare` read and dropped, in words."""
    columns = ", ".join(f"{role}: {name}" for role, name in result["columns"].items() if name)
    dropped = {"of the log": result["dropped"], "of the item file": result["item_file_dropped"]}
    return [
        f"Read {result['rows']:,} rows of {result['source']} ({result['format']}).",
        f"Columns: {columns}.",
        *(
            f"Dropped {n:,} {of}: {why}."
            for of, counts in dropped.items()
            for why, n in counts.items()
        ),
    ]


def _name_faults(path: Path, drops: DroppedRows) -> None:
    for reason, lines in drops.lines.items():
        count = drops.counts[reason]
        named = ", ".join(f"line {line}" for line in lines) + ", …" * (count > len(lines))
        logger.warning("%s: dropped %d as '%s': %s.", path, count, reason, named)


def _check_item_file(listed: ItemFile, log: Log, path: Path) -> None:
    if listed.example is None:
        raise UserError(f"{path} has no rows.")
    if not listed.texts:
        raise UserError(
            f"No item of the log is in {path}. The log's ids look like {log.item_ids[0]!r}, and "
            f"that file's like {listed.example!r}. Pass --item-column or --id-column."
        )
    if not any(title for title, _ in listed.texts.values()):
        logger.warning("%s gives no item a title. If it has them, pass --title-column.", path)


def _select(log: Log, listed: ItemFile | None, options: PrepareOptions, drops: DroppedRows) -> Ints:
    """The rows that stay, ordered by user, then by time, then as in the file."""
    rows = np.lexsort((*(key for key in reversed(log.times or ()) if key.any()), log.users))
    advice = []

    def keep(mask: np.ndarray, reason: str, remedy: str) -> None:
        nonlocal rows
        before, rows = len(rows), rows[mask]
        drops.counts[reason] += before - len(rows)
        if before - len(rows) > before / 2:
            advice.append(f"{before - len(rows):,} of {before:,} rows {remedy}")

    if not options.keep_repeats:
        first = np.zeros(len(rows), bool)
        pairs = log.users[rows] * len(log.item_ids) + log.items[rows]
        first[np.unique(pairs, return_index=True)[1]] = True
        keep(first, "repeat", "repeat an item for its user: --keep-repeats keeps them.")
    if listed:
        known = np.array([item in listed.texts for item in log.item_ids])
        remedy = "are of items that the item file lacks: leave out --items to keep them."
        keep(known[log.items[rows]], "not in the item file", remedy)
    users, items = log.users[rows], log.items[rows]
    least = options.min_user_count or options.min_count, options.min_item_count or options.min_count
    core = _core(users, items, *least)
    keep(core, "under the minimum count", _core_advice(users, items, core, least))

    usable = len(rows) and np.bincount(log.users[rows]).max() >= SHORTEST
    if not usable:
        what = (
            f"No user has the {SHORTEST} items that a split needs"
            if len(rows)
            else "Nothing is left"
        )
        raise UserError("\n".join([f"{what}, of {len(log.users):,} rows.", *advice]))
    if len(rows) < _LITTLE * len(log.users):
        logger.warning("Only %s rows are left. %s", f"{len(rows):,}", " ".join(advice))
    return rows


def _core(users: Ints, items: Ints, least_of_user: int, least_of_item: int) -> np.ndarray:
    """Drop users and items under their minimum count, until none is left to drop."""
    rows, kept = np.arange(len(users)), np.zeros(len(users), bool)
    while len(rows):
        who, what = users[rows], items[rows]
        enough = (np.bincount(who)[who] >= least_of_user) & (
            np.bincount(what)[what] >= least_of_item
        )
        if enough.all():
            break
        rows = rows[enough]
    kept[rows] = True
    return kept


def _core_advice(users: Ints, items: Ints, core: np.ndarray, least: tuple[int, int]) -> str:
    """The mildest change of flags that would keep a good deal more, found by trying it."""
    text = "are under the minimum counts"
    if core.mean() >= _LITTLE:
        return f"{text}: lower --min-count."
    fewer = min(least[0], SHORTEST)
    trials = {
        f"--min-user-count {fewer}": (fewer, least[1]),
        "--min-item-count 1": (least[0], 1),
        f"--min-user-count {fewer} --min-item-count 1": (fewer, 1),
    }
    left = {flags: int(_core(users, items, *counts).sum()) for flags, counts in trials.items()}
    flags = next(flags for flags in left if 2 * left[flags] >= max(left.values()))
    if left[flags] <= core.sum():
        return f"{text}, and no lower --min-count helps: few users have {SHORTEST} items."
    return f"{text}: lower --min-count. With {flags}, {left[flags]:,} would be left."


def _dataset(name: str, log: Log, rows: Ints, listed: ItemFile | None) -> Dataset:
    users, items = log.users[rows], log.items[rows]
    starts = np.flatnonzero(np.diff(users, prepend=-1))
    ends = np.append(starts[1:], len(rows))
    ids = np.array(log.item_ids, object)[items].tolist()
    sequences = {
        log.user_ids[user]: tuple(ids[start:end])
        for user, start, end in zip(
            users[starts].tolist(), starts.tolist(), ends.tolist(), strict=True
        )
    }
    tied = None
    if log.times:
        last = ends[ends - starts >= SHORTEST] - 1
        same = [key[rows[last]] == key[rows[last - 1]] for key in log.times]
        tied = int(np.all(same, axis=0).sum())
    kept = (log.item_ids[item] for item in np.unique(items).tolist())
    texts = {item: listed.texts[item] for item in kept} if listed else {}
    titles, descriptions = ({item: text[part] for item, text in texts.items()} for part in (0, 1))
    return Dataset(name, sequences, titles, descriptions, tied_targets=tied)
