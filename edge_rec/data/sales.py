"""Recognizes a shop's log, whose rows are the lines of orders, and gives it a shop's defaults."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from edge_rec.data.charges import is_charge
from edge_rec.data.log import Ints, Log
from edge_rec.data.raw.columns import normalize_name
from edge_rec.data.raw.log_columns import ORDER_NAMES, QUANTITY_NAMES
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.split import MIN_ITEMS

_SALES_NAMES = {*QUANTITY_NAMES, *ORDER_NAMES, "price", "unitprice", "lineitemprice", "salesvalue"}
_REVIEW_NAMES = {"rating", "overall", "stars", "score"}
_UNAMBIGUOUS = re.compile(r"postage|shipping|versand|(bank|delivery) (charge|fee)", re.IGNORECASE)


def has_sales(log: Log, header: Iterable[str]) -> bool:
    """Tell whether a log has order ids, or else quantities or prices and no ratings."""
    names = set(map(normalize_name, header))
    return log.orders is not None or (bool(names & _SALES_NAMES) and not names & _REVIEW_NAMES)


def charges_in(
    log: Log, texts: Mapping[str, tuple[str, str]], kept: set[str], *, of_sales: bool
) -> dict[str, str]:
    """Map the ids of charges to their titles. Outside sales, "Delivery" may well be a film."""
    names = {id: texts.get(id, ("",))[0] or id for id in log.item_ids if id not in kept}
    found = {id: name for id, name in names.items() if is_charge(name)}
    return {id: name for id, name in found.items() if of_sales or _UNAMBIGUOUS.search(name)}


def has_order_lines(log: Log) -> bool:
    """Tell whether most users' last two rows are lines of one order."""
    keys: tuple[Ints, ...] = log.times or ()
    if log.orders is not None:
        keys = (np.where(log.orders < 0, -1 - np.arange(len(log.orders)), log.orders),)
    elif not keys:
        return False
    rows = log.in_time_order()
    users = log.users[rows]
    steps = [np.diff(key[rows]) for key in keys]
    same_user, same_order = np.diff(users) == 0, np.all(np.equal(steps, 0), axis=0)
    counts = np.bincount(users)
    last_steps = (np.cumsum(counts) - 2)[counts >= MIN_ITEMS]
    later_orders = np.bincount(users[1:][same_user & ~same_order], minlength=1)
    can_be_split = later_orders.max() >= 2
    return bool(can_be_split and same_order[last_steps].mean() > 0.5)


def with_defaults(options: PrepareOptions, *, is_shop: bool) -> PrepareOptions:
    """Settle what is held out, and whether repeats stay."""
    hold_out = options.hold_out or ("order" if is_shop else "item")
    keeps = options.keep_repeats or (is_shop and hold_out != "item" and not options.drop_repeats)
    return options.replace(hold_out=hold_out, keep_repeats=keeps)
