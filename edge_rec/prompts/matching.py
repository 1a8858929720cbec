"""From a list in free text to catalogue items."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rapidfuzz import fuzz, process

from edge_rec.data.text import clean
from edge_rec.prompts.list_text import entries, readings

FUZZY_THRESHOLD = 90
"""The least similarity of a fuzzy match: 100 · (1 − insertions and deletions / both lengths)."""
SHORTEST_START = 24
"""An entry of this many characters is also a fuzzy match for the only title that it begins."""
KINDS = ("exact", "fuzzy", "unknown", "repeated")


@dataclass(frozen=True)
class MatchedList:
    items: list[str]
    """Distinct catalogue items. An unknown or repeated entry takes no rank."""
    counts: dict[str, int]
    """How many entries were of each of the KINDS."""


class Matcher:
    def __init__(self, titles: Mapping[str, str]) -> None:
        self._items: dict[str, list[str]] = defaultdict(list)
        for item, title in titles.items():
            self._items[title].append(item)
        self._items.pop("", None)
        self._by_folded = {title.casefold(): title for title in reversed(self._items)}
        self._folded = list(self._by_folded)
        self._sorted = sorted(self._folded)

    def match(self, text: str, k: int, excluded: Collection[str] = ()) -> MatchedList:
        """Read the first `k` entries. Items that share a title follow each other, as in search."""
        named: list[str] = []
        counts = Counter[str]()
        for entry in entries(text)[:k]:
            title, kind = self._title(entry)
            counts["repeated" if title in named else kind] += 1
            if title and title not in named:
                named.append(title)
        items = [item for title in named for item in self._items[title] if item not in excluded]
        return MatchedList(items[:k], {kind: counts[kind] for kind in KINDS})

    def _title(self, entry: str) -> tuple[str | None, str]:
        candidates = [(clean(text), guess) for text, guess in readings(entry)]
        sure = [text for text, guess in candidates if not guess]
        for text in sure:
            if title := text if text in self._items else self._by_folded.get(text.casefold()):
                return title, "exact"
        for text in dict.fromkeys(text.casefold() for text, _ in candidates):
            if nearest := process.extractOne(
                text, self._folded, scorer=fuzz.ratio, score_cutoff=FUZZY_THRESHOLD
            ):
                return self._by_folded[nearest[0]], "fuzzy"
            if begun := self._only_title_from(text):
                return self._by_folded[begun], "fuzzy"
        return None, "unknown"

    def _only_title_from(self, start: str) -> str | None:
        at = bisect_left(self._sorted, start)
        begun = [title for title in self._sorted[at : at + 2] if title.startswith(start)]
        return begun[0] if len(begun) == 1 and len(start) >= SHORTEST_START else None
