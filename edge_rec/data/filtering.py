"""Filters and orders a log's rows, and turns them into a dataset."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.data.log import Ints, Log
from edge_rec.data.orders import by_date, by_last_order, cutoff_time
from edge_rec.data.raw.ids import listed_ids
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.split import MIN_ITEMS

logger = logging.getLogger(__name__)

_FEW_ROWS_SHARE = 0.1
"""Advice is given if a step leaves less than this share of its rows."""
_SHARED_ID_SHARE, _SHARED_ID_TIMES_MEDIAN = 0.1, 20
_PLACEHOLDER = re.compile(r"0+|-1?|9{4,}|guest|gast|anon(ymous)?|unknown|walk-?in", re.IGNORECASE)


def select_rows(
    log: Log,
    listed: Collection[str] | None,
    charges: Mapping[str, str],
    options: PrepareOptions,
    dropped: Counter[str],
) -> tuple[Ints, Ints]:
    """Return the rows that pass the filters, and separately those from the --hold-out date on.

    Both are ordered by user, then by time, then as in the log.
    """
    rows, advice = log.in_time_order(), []

    def keep(mask: np.ndarray, reason: str, remedy: str) -> None:
        nonlocal rows
        before, rows = len(rows), rows[mask]
        dropped[reason] += before - len(rows)
        if before - len(rows) > before / 2:
            advice.append(f"{before - len(rows):,} of {before:,} rows {remedy}")

    for kind, named, ids, column in (
        ("user", options.drop_users, log.user_ids, log.users),
        ("item", options.drop_items, log.item_ids, log.items),
    ):
        if unwanted := listed_ids(named):
            flag = f"--drop-{kind}s"
            if unknown := unwanted.difference(ids):
                raise UserError(f"{flag} names {min(unknown)!r}, and the log has no such {kind}.")
            wanted = np.array([id not in unwanted for id in ids])
            keep(wanted[column[rows]], f"named by {flag}", f"are of the {kind}s in {flag}.")
    for id, title in charges.items():
        reason = f"the charge {title!r}, which is no product (--keep-ids {id!r} keeps it)"
        keep(log.items[rows] != log.item_ids.index(id), reason, f"are {reason}.")
    guest = _guest_id(log.users[rows], log.user_ids, listed_ids(options.keep_ids))
    if guest is not None:
        reason = f"guests, under the id {log.user_ids[guest]!r} (--keep-ids keeps it)"
        keep(log.users[rows] != guest, reason, f"are of {reason}.")
    if not options.keep_repeats:
        first = np.zeros(len(rows), bool)
        pairs = log.users[rows] * len(log.item_ids) + log.items[rows]
        first[np.unique(pairs, return_index=True)[1]] = True
        keep(first, "repeat", "repeat an item for its user: --keep-repeats keeps them.")
    if listed:
        known = np.array([item in listed for item in log.item_ids])
        remedy = "are of items that the item file lacks: leave out --items to keep them."
        keep(known[log.items[rows]], "not in the item file", remedy)
    later = rows[:0]
    if (cut := cutoff_time(log, options.hold_out)) is not None and log.times:
        rows, later = rows[log.times[0][rows] < cut], rows[log.times[0][rows] >= cut]
    users, items = log.users[rows], log.items[rows]
    least = options.min_user_count or options.min_count, options.min_item_count or options.min_count
    core = _k_core(users, items, *least)
    keep(core, "under the minimum count", _k_core_advice(users, items, core, least))

    usable = len(rows) and np.bincount(log.users[rows]).max() >= MIN_ITEMS
    if not usable:
        too_short = f"No user has the {MIN_ITEMS} items that a split needs"
        what = too_short if len(rows) else "Nothing is left"
        raise UserError("\n".join([f"{what}, of {len(log.users):,} rows.", *advice]))
    if len(rows) + len(later) < _FEW_ROWS_SHARE * len(log.users):
        logger.warning("Only %s rows are left. %s", f"{len(rows):,}", " ".join(advice))
    return rows, later


def _k_core(users: Ints, items: Ints, least_of_user: int, least_of_item: int) -> np.ndarray:
    """Return a mask of the k-core: the rows whose user and item keep their minimum counts."""
    rows, kept = np.arange(len(users)), np.zeros(len(users), bool)
    while len(rows):
        who, what = users[rows], items[rows]
        enough = np.bincount(who)[who] >= least_of_user
        enough &= np.bincount(what)[what] >= least_of_item
        if enough.all():
            break
        rows = rows[enough]
    kept[rows] = True
    return kept


def _k_core_advice(users: Ints, items: Ints, core: np.ndarray, least: tuple[int, int]) -> str:
    """Suggest the mildest change of flags that keeps many more rows, found by trying each."""
    text = "are under the minimum counts"
    if core.mean() >= _FEW_ROWS_SHARE:
        return f"{text}: lower --min-count."
    fewer = min(least[0], MIN_ITEMS)
    trials = {
        f"--min-user-count {fewer}": (fewer, least[1]),
        "--min-item-count 1": (least[0], 1),
        f"--min-user-count {fewer} --min-item-count 1": (fewer, 1),
    }
    left = {flags: int(_k_core(users, items, *counts).sum()) for flags, counts in trials.items()}
    flags = next(flags for flags in left if 2 * left[flags] >= max(left.values()))
    if left[flags] <= core.sum():
        return f"{text}, and no lower --min-count helps: few users have {MIN_ITEMS} items."
    return f"{text}: lower --min-count. With {flags}, {left[flags]:,} would be left."


def as_dataset(name: str, log: Log, rows: Ints, later: Ints, hold_out: str) -> Dataset:
    if hold_out != "item":
        sequences, held_out = (
            by_last_order(log, rows) if hold_out == "order" else by_date(log, rows, later, hold_out)
        )
        return Dataset(name, sequences, held_out=held_out)
    users, items = log.users[rows], log.items[rows]
    starts = np.flatnonzero(np.diff(users, prepend=-1))
    ends = np.append(starts[1:], len(rows))
    ids = np.array(log.item_ids, object)[items].tolist()
    spans = zip(users[starts].tolist(), starts.tolist(), ends.tolist(), strict=True)
    sequences = {log.user_ids[user]: tuple(ids[start:end]) for user, start, end in spans}
    tied = None
    if log.times:
        last = ends[ends - starts >= MIN_ITEMS] - 1
        same = [key[rows[last]] == key[rows[last - 1]] for key in log.times]
        tied = int(np.all(same, axis=0).sum())
    return Dataset(name, sequences, tied_targets=tied)


def with_titles(
    dataset: Dataset,
    texts: Mapping[str, tuple[str, str]],
    order: Iterable[str],
    *,
    keep_all: bool = False,
) -> Dataset:
    """Attach the (title, description) pairs of `texts` to the dataset, in the given `order`."""
    kept = {id: texts.get(id, ("", "")) for id in order if id in dataset.occurring} if texts else {}
    kept |= texts if keep_all else {}
    titles, descriptions = ({id: text[part] for id, text in kept.items()} for part in (0, 1))
    return replace(dataset, titles=titles, descriptions=descriptions)


def _guest_id(users: Ints, ids: list[str], kept: Collection[str]) -> int | None:
    """Return the user who stands for all guests: one with a placeholder's id and very many rows."""
    counts = np.bincount(users, minlength=1)
    most, user = counts.max(), int(counts.argmax())
    if most <= _SHARED_ID_SHARE * len(users) or ids[user] in kept:
        return None
    if most <= _SHARED_ID_TIMES_MEDIAN * np.median(counts[counts > 0]):
        return None
    if _PLACEHOLDER.fullmatch(ids[user]):
        return user
    logger.warning(
        "The user %r has %.0f%% of the rows. If that id stands for all guests, pass "
        "--drop-users %r.",
        *(ids[user], 100 * most / len(users), ids[user]),
    )
    return None
