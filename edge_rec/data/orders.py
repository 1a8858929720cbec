"""Holds out whole orders: each user's last, or their first from a date on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import HeldOut, numbered
from edge_rec.data.log import Ints, Log
from edge_rec.data.raw.dates import in_utc

Sequences = dict[str, tuple[str, ...]]
_Orders = dict[object, list[str]]
_Cases = list[tuple[str, list[str], list[str]]]
_OUTLIER_SHARE = 0.01
"""The oldest rows do not count towards the log's length: a date of 1970 is often no date."""
_VALIDATION_SHARE = 0.1
"""Validation takes this share of the time before the date, so nothing later affects it."""


def cutoff_time(log: Log, hold_out: str | None) -> int | None:
    """Return the --hold-out date in seconds since 1970, or None if the split is not by date."""
    if hold_out is None or hold_out in ("item", "order"):
        return None
    if not log.times or not log.are_dates:
        raise UserError(f"--hold-out {hold_out} needs a column of dates. Pass --time-column.")
    cut = int(in_utc(datetime.fromisoformat(hold_out)).timestamp())
    if not log.times[0].min() < cut <= log.times[0].max():
        raise UserError(
            f"--hold-out {hold_out} is outside the log: {' to '.join(log.time_span() or ())}."
        )
    return cut


def _orders_by_user(log: Log, rows: Ints) -> dict[str, _Orders]:
    """Group time-ordered `rows` into orders: by the order's id, or else by equal times."""
    if log.orders is None and not log.times:
        raise UserError("Orders cannot be told apart. Pass --order-column or --time-column.")
    ids = log.orders[rows] if log.orders is not None else np.full(len(rows), -1)
    seconds, nanos = (key[rows] for key in log.times) if log.times else (rows, rows)
    grouped: dict[int, _Orders] = defaultdict(lambda: defaultdict(list))
    columns = (part.tolist() for part in (log.users[rows], log.items[rows], ids, seconds, nanos))
    for user, item, order, *time in zip(*columns, strict=True):
        grouped[user][order if order >= 0 else tuple(time)].append(log.item_ids[item])
    return {log.user_ids[user]: orders for user, orders in grouped.items()}


def _flatten(orders: Iterable[list[str]]) -> list[str]:
    return [item for order in orders for item in order]


def _held_out(by: str, valid: _Cases, test: _Cases, lacking: str) -> HeldOut:
    if not valid or not test:
        raise UserError(
            f"--hold-out {by} leaves no case to {'test' if valid else 'validate'} on: {lacking}."
        )
    return HeldOut(by, {"valid": numbered(valid), "test": numbered(test)})


def by_last_order(log: Log, rows: Ints) -> tuple[Sequences, HeldOut]:
    """Hold out the last order for test and the one before for validation, but never the first."""
    sequences, valid, test = {}, _Cases(), _Cases()
    for user, by_id in _orders_by_user(log, rows).items():
        orders = list(by_id.values())
        sequences[user] = tuple(_flatten(orders[: max(1, len(orders) - 2)]))
        for cases, back in ((test, 1), (valid, 2)):
            if len(orders) > back:
                cases.append((user, _flatten(orders[:-back]), orders[-back]))
    lacking = "no user has three orders. Pass --hold-out item"
    return sequences, _held_out("order", valid, test, lacking)


def by_date(log: Log, before: Ints, after: Ints, date: str) -> tuple[Sequences, HeldOut]:
    cut = cutoff_time(log, date)
    assert log.times and cut is not None
    times = log.times[0][before]
    span = cut - np.quantile(times, _OUTLIER_SHARE, method="lower")
    is_early = times < cut - _VALIDATION_SHARE * span
    periods = before[is_early], before[~is_early], after
    early, late, later = (_orders_by_user(log, rows) for rows in periods)

    def cases(
        targets: dict[str, _Orders], *past: dict[str, _Orders]
    ) -> Iterator[tuple[str, list[str], list[str]]]:
        for user, orders in targets.items():
            earlier = [period.get(user, {}) for period in past]
            history = [item for own in earlier for item in _flatten(own.values())]
            # An order that began before the period is no target.
            fresh = [items for id, items in orders.items() if not any(id in own for own in earlier)]
            if history and fresh:
                yield user, history, fresh[0]

    lacking = "no user comes back in that period. Choose another date"
    held_out = _held_out(date, [*cases(late, early)], [*cases(later, early, late)], lacking)
    return {user: tuple(_flatten(orders.values())) for user, orders in early.items()}, held_out
