"""Finds the held-out rows of a given split that its earlier files hold too."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from edge_rec.data.inspection import repeat_share

MAX_LEAKED_SHARE = 0.05
"""Up to this share of the test rows are taken out of the earlier files. More is refused."""
_NO_REPEATS = 0.01
_MIN_CONTEXT = 3
"""How many items before a target must match its history, if the history has that many."""
_DAY = 86400


class Row(NamedTuple):
    user: str
    history: list[str] | None
    target: str
    time: int | None = None


class Copies(NamedTuple):
    places: set[int]
    """The rows of the earlier file that are copies of held-out rows."""
    copied: int
    """How many held-out rows have a copy."""
    usual_share: float = 0.0
    """The share of the earlier file's rows that are copies of each other."""


class RepeatRates(NamedTuple):
    """A user's next item is this often any earlier one, and this often the one just before."""

    ever: float
    at_once: float


def repeat_rates(train: Sequence[Row], *, declared: bool) -> RepeatRates:
    """Measure the training rows' repeats. If repeats are `declared`, any number may be real."""
    sequences = _items_by_user(train).values()
    at_end = sum(items[-1] in items[:-1] for items in sequences) / max(len(sequences), 1)
    at_once = sum(a == b for items in sequences for a, b in pairwise(items)) / max(len(train), 1)
    if declared:
        return RepeatRates(1.0, max(at_once, _NO_REPEATS))
    return RepeatRates(max(repeat_share(sequences), at_end), at_once)


def _items_by_user(rows: Iterable[Row]) -> dict[str, list[str]]:
    items = defaultdict(list)
    for row in rows:
        items[row.user].append(row.target)
    return items


def _time_unit(earlier: Sequence[Row], later: Sequence[Row]) -> int | None:
    """Return the seconds to which both files give times, or None if one has no times."""
    if not earlier or not later or earlier[0].time is None or later[0].time is None:
        return None
    has_days = any(all(row.time and row.time % _DAY == 0 for row in f) for f in (earlier, later))
    return _DAY if has_days else 1


def find_copies(earlier: Sequence[Row], later: Sequence[Row], rates: RepeatRates) -> Copies:
    """Find the rows of `later` in `earlier`, by the best evidence that both files have."""
    if not earlier or not later:
        return Copies(set(), 0)
    unit = _time_unit(earlier, later)
    if not unit and (earlier[0].history is None or later[0].history is None):
        return _copies_by_item(earlier, later, rates)

    def key(row: Row) -> Hashable:
        return row.user, row.target, (row.time or 0) // unit if unit else tuple(row.history or ())

    keys, wanted = [*map(key, earlier)], Counter(map(key, later))
    places = {n for n, own in enumerate(keys) if own in wanted}
    count = sum(wanted[own] for own in {keys[n] for n in places})
    return Copies(places, count, 1 - len(set(keys)) / len(keys))


def _copies_by_item(earlier: Sequence[Row], later: Sequence[Row], rates: RepeatRates) -> Copies:
    """Without times, a copy looks like a repeat purchase. Only their frequency tells them apart."""
    past = _items_by_user(earlier)

    def are_copies(rows: list[Row], usual: float) -> bool:
        return usual < _NO_REPEATS or len(rows) / len(later) > (1 + usual) / 2

    pairs = {(row.user, row.target) for row in earlier}
    found = [row for row in later if (row.user, row.target) in pairs]
    if not are_copies(found, rates.ever):
        ending = {u for u, own in _items_by_user(later).items() if past[u][-len(own) :] == own}
        found = [row for row in later if row.user in ending]
        found = found if are_copies(found, rates.at_once) else []
    wanted, places = Counter((row.user, row.target) for row in found), set()
    for place in reversed(range(len(earlier))):
        if wanted[pair := (earlier[place].user, earlier[place].target)]:
            wanted[pair] -= 1
            places.add(place)
    return Copies(places, len(found))


def find_later_rows(earlier: Sequence[Row], test: Sequence[Row]) -> tuple[set[int], float]:
    """Return the rows that follow a test row of their user, and the share of such test rows."""
    if not (unit := _time_unit(earlier, test)):
        return set(), 0.0
    first, last = dict[str, int](), dict[str, int]()
    for row in test:
        time = (row.time or 0) // unit
        first[row.user] = min(first.get(row.user, time), time)
    places = set()
    for place, row in enumerate(earlier):
        if (time := (row.time or 0) // unit) > first.get(row.user, time):
            places.add(place)
            last[row.user] = max(last.get(row.user, time), time)
    followed = sum(row.user in last and (row.time or 0) // unit < last[row.user] for row in test)
    return places, followed / len(test)


def cut_at_targets(sequences: dict[str, list[list[str]]], rows: Sequence[Row]) -> tuple[int, int]:
    """End each user's training sequences before any place where one of `rows` is answered.

    Return how many of `rows` were found, and how many items were cut off.
    """
    by_user, found, cut = defaultdict(list), set(), 0
    for number, row in enumerate(rows):
        if row.history:
            by_user[row.user, row.target].append((number, row.history))
    for user, pieces in sequences.items():
        for items in pieces:
            end = len(items)
            for at, item in enumerate(items):
                for number, history in by_user.get((user, item), ()):
                    size = min(at, len(history))
                    enough = size >= min(len(history), _MIN_CONTEXT)
                    if enough and items[at - size : at] == history[-size:]:
                        found.add(number)
                        end = min(end, at)
            cut += len(items) - end
            del items[end:]
    return len(found), cut
