"""Find the catalogue title that a text names, and never a sequel, a remake or another size."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile

from rapidfuzz import fuzz, process
from rapidfuzz.distance import OSA

from edge_rec.data.text import clean
from edge_rec.lists.titles import (
    ARTICLES,
    ASCII_PUNCTUATION,
    MARKS,
    Title,
    Words,
    key_of,
    numbers_in,
    parse_title,
    without_article,
    words_of,
)

FUZZY_THRESHOLD = 90
"""The least similarity of a misspelling: 100 · (1 − insertions and deletions / both lengths)."""
_SHORTEST_START = 24
"""An entry of this many characters also matches the only title that it begins."""
_MINOR_WORDS = ARTICLES | {"and", "of", "part", "vol", "episode", "chapter"}


class TitleIndex:
    """Each method returns all the titles that fit best, so more than one means ambiguity.

    Two titles whose years or numbers differ never match.
    """

    def __init__(self, titles: Iterable[str]) -> None:
        self._parsed = {title: parse_title(title) for title in titles if title}
        self._by_folded, self._by_full_name, self._by_name, self._by_other_name = (
            defaultdict[str, list[str]](list) for _ in range(4)
        )
        self._by_bare_name, self._by_part, self._by_name_and_year = (
            defaultdict[str, list[str]](list) for _ in range(3)
        )
        for text, title in self._parsed.items():
            self._by_folded[_folded(text)].append(text)
            if title.name:
                self._add(text, title)
        self._longest = 200 + 2 * max(map(len, self._parsed), default=0)
        self._keys = sorted(self._by_full_name.keys() | self._by_name.keys())
        self._parts = {part for title in self._parsed.values() for part in title.parts}
        self._vocabulary = {word for title in self._parsed.values() for word in title.full_name}

    def _add(self, text: str, title: Title) -> None:
        self._by_full_name[key_of(title.full_name)].append(text)
        if title.other_names:
            self._by_name[key_of(title.name)].append(text)
        for other in title.other_names:
            self._by_other_name[key_of(other)].append(text)
        for name in (title.name, *(title.other_names if title.year else ())):
            self._by_bare_name[key_of(without_article(name))].append(text)
        if title.year:
            dated = {(*name, title.year) for name in (title.name, *title.other_names)}
            for name in dated | {words_of(text)}:
                self._by_name_and_year[key_of(name)].append(text)
            for part in title.parts if len(title.parts) > 1 else ():
                self._by_part[key_of(without_article(part))].append(text)

    def exact(self, text: str) -> list[str]:
        """Return the titles that have this name, in any of the usual ways of writing it."""
        if len(text) > self._longest:
            return []
        for name in (text := clean(text), text.strip(MARKS), text.removesuffix(".").strip(MARKS)):
            if found := [name] if name in self._parsed else self._by_folded.get(_folded(name)):
                return found
        return _first(self._exact(text, parse_title(text)))

    def fuzzy(self, text: str) -> list[str]:
        """Return the titles of which this is a shortened or misspelled form."""
        entry = parse_title(clean(text) if len(text) <= self._longest else "")
        return _first(self._fuzzy(entry)) if entry.name else []

    def has_part(self, text: str) -> bool:
        """Tell whether the text is some title's main title or subtitle."""
        return words_of(text) in self._parts

    def _exact(self, text: str, entry: Title) -> Iterator[list[str]]:
        key, year = key_of(entry.full_name), entry.year
        if year:  # The year may belong to the name, as in "Madden NFL 2004".
            yield self._by_full_name.get(key_of((*entry.full_name, year)), [])
        # A title with a year is a work, whose brackets hold its other names.
        works = [t for t in self._by_name.get(key, ()) if year or self._parsed[t].year]
        yield self._of_year([*self._by_full_name.get(key, ()), *works], year)
        others = [t for t in self._by_other_name.get(key, ()) if year or self._parsed[t].year]
        yield self._of_year(others, year)
        yield self._by_name_and_year.get(key_of(words_of(text)), [])
        if year and entry.other_names:
            yield self._by_name_and_year.get(key_of((*entry.name, year)), [])

    def _fuzzy(self, entry: Title) -> Iterator[list[str]]:
        if not entry.other_names:
            yield self._of_year(self._by_name.get(key_of(entry.name), ()), entry.year)
        yield self._with_other_article(entry)
        if entry.year:
            for other in entry.other_names:
                yield self._by_name_and_year.get(key_of((*other, entry.year)), [])
            yield self._by_subtitle(entry)
        yield self._misspelled(entry)
        yield self._begun_by(entry)

    def _of_year(self, titles: Iterable[str], year: str | None) -> list[str]:
        """Keep the titles of this year, or else those that state none."""
        if not year:
            return list(titles)
        return _first([t for t in titles if self._parsed[t].year == y] for y in (year, None))

    def _with_other_article(self, entry: Title) -> list[str]:
        bare = without_article(entry.name if entry.year else entry.full_name)
        found = self._of_year(self._by_bare_name.get(key_of(bare), ()), entry.year)
        # An added article can make a sequel of a short name, as in "The Final Destination".
        is_safe = entry.name[0] not in ARTICLES or len(bare) > 2
        return [t for t in found if is_safe or (entry.year and self._parsed[t].year)]

    def _by_subtitle(self, entry: Title) -> list[str]:
        """Match "Star Wars (1977)" and "A New Hope (1977)" to a title that has both parts."""
        parts, found = [without_article(part) for part in entry.parts], []
        for text in self._of_year(self._by_part.get(key_of(parts[-1]), ()), entry.year):
            own = [without_article(part) for part in self._parsed[text].parts]
            omitted = [part for part in own if part not in parts]
            is_sequel = parts == own[:1] and any(_numbers_a_sequel(part) for part in omitted)
            if len(omitted) == len(own) - len(parts) and not is_sequel and _has_content(parts[0]):
                found.append(text)
        # The entry may instead name the series before a title that the catalogue has alone.
        last = key_of((*entry.parts[-1], entry.year or ""))
        return found or (self._by_name_and_year.get(last, []) if len(parts) > 1 else [])

    def _misspelled(self, entry: Title) -> list[str]:
        words = entry.name if entry.year else entry.full_name
        near = process.extract(
            key_of(words), self._keys, scorer=fuzz.ratio, score_cutoff=FUZZY_THRESHOLD, limit=None
        )
        found = []
        for text in self._of_year([t for key, *_ in near for t in self._with_key(key)], entry.year):
            title = self._parsed[text]
            # Films' names lie close together, as "Frida" and "Friday" do, so the year must agree.
            if (entry.year or not title.year) and any(
                self._is_misspelling(words, name, same_year=bool(title.year))
                for name in (title.name, title.full_name)
            ):
                found.append(text)
        return found

    def _is_misspelling(self, written: Words, name: Words, *, same_year: bool) -> bool:
        """Tell a slip from another word, such as "Blue" for "Black" or "Aliens" for "Alien"."""
        ours, theirs = ([w for w in words if w not in _MINOR_WORDS] for words in (written, name))
        if numbers_in(written) != numbers_in(name) or len(ours) != len(theirs):
            return False
        slips = [(a, b) for a, b in zip(ours, theirs, strict=True) if a != b]
        if any(len(b) < 4 or OSA.distance(a, b) > 1 + len(b) // 8 for a, b in slips):
            return False
        is_another_word = any(
            a in self._vocabulary or a.rstrip("s") == b.rstrip("s") for a, b in slips
        )
        return same_year or (len(ours) > (1 if slips else 2) and not is_another_word)

    def _begun_by(self, entry: Title) -> list[str]:
        """Match the start of a long title, unless all that it lacks is a subtitle or a number."""
        words, key = entry.full_name, key_of(entry.full_name)
        if len(" ".join(words)) < _SHORTEST_START:
            return []
        at = bisect_left(self._keys, key)
        begun = takewhile(lambda other: other.startswith(key), self._keys[at : at + 3])
        found = [*{text for other in begun for text in self._with_key(other)}]
        if len(found) != 1 or (title := self._parsed[found[0]]).year not in (None, entry.year):
            return []
        rest = title.name[len(words) :]
        is_series = not title.year and ": " in found[0] and words == title.parts[0]
        is_variant = len(rest) <= 3 and (numbers_in(rest) or 0 < len("".join(rest)) < 3)
        return [] if is_series or is_variant or _numbers_a_sequel(rest[:2]) else found

    def _with_key(self, key: str) -> list[str]:
        return [*self._by_full_name.get(key, ()), *self._by_name.get(key, ())]


def _folded(text: str) -> str:
    return " ".join(text.translate(ASCII_PUNCTUATION).casefold().split())


def _first(attempts: Iterable[list[str]]) -> list[str]:
    return next(([*dict.fromkeys(found)] for found in attempts if found), [])


def _has_content(words: Words) -> bool:
    return any(word not in _MINOR_WORDS and not word[0].isdigit() for word in words)


def _numbers_a_sequel(words: Words) -> bool:
    """Tell whether the words are "2", "Part 2" or "Vol. 3". Episodes often start above 1."""
    is_numbered = numbers_in(words) not in ([], ["1"])
    return is_numbered and not _has_content(words) and words[0] != "episode"
