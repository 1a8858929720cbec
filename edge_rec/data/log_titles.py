"""Takes items' titles from a log's own rows, in which an item's title varies a little."""

from collections import Counter

from edge_rec.data.log import Ints
from edge_rec.data.text import field_text

_AGREEMENT = 0.8
_MAX_EXTRA_TITLES = 100_000


class LogTitles:
    """Counts each item's titles. A guessed column is ignored if it varies, as review titles do."""

    def __init__(self, *, named: bool) -> None:
        self._named, self._last_item = named, 0
        self._counts: Counter[tuple[int, str]] = Counter()
        self._given_up = False

    def add(self, item: int, title: object) -> None:
        if not self._given_up:
            self._counts[item, str(title)] += 1
            self._last_item = max(item, self._last_item)
            spare = len(self._counts) - 2 * self._last_item
            self._given_up = spare > _MAX_EXTRA_TITLES and not self._named

    def by_item(self, places: Ints, ids: list[str]) -> dict[str, str]:
        """Return each item's commonest title. `places` maps the items of `add` into `ids`."""
        titles: dict[str, str] = {}
        agreeing = 0
        for (item, title), count in [] if self._given_up else self._counts.most_common():
            is_untitled = places[item] >= 0 and ids[places[item]] not in titles
            if is_untitled and (text := field_text(title)):
                titles[ids[places[item]]], agreeing = text, agreeing + count - 1
        repeats = self._counts.total() - len(titles)
        return titles if self._named or agreeing > _AGREEMENT * repeats else {}
