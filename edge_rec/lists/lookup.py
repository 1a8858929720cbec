"""Find catalogue items by what a person calls them: an id or a title."""

import csv
import logging
from collections import defaultdict
from functools import cache, cached_property
from pathlib import Path

from edge_rec.core.errors import UserError
from edge_rec.core.reading import read_text
from edge_rec.data.raw.ids import plain_id
from edge_rec.data.text import clean
from edge_rec.prompts.catalog import Catalog

log = logging.getLogger(__name__)

_SUGGESTIONS = 3
_LEAST_SIMILARITY = 65
_LONGEST_NAME = 300


class Lookup:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @cached_property
    def _by_title(self) -> dict[str, list[int]]:
        numbers = defaultdict(list)
        for number, title in enumerate(self._catalog.titles):
            if title:
                numbers[title.casefold()].append(number)
        return dict(numbers)

    @cached_property
    def _longest_title(self) -> int:
        return max(map(len, self._catalog.titles))

    def find(self, name: str) -> list[int]:
        """Return the item with this id, or else all items with this title, in any letter case."""
        number = self._catalog.number_of.get(name.strip())
        if number is not None:
            return [number]
        is_too_long = len(name) > _LONGEST_NAME + 2 * self._longest_title
        return [] if is_too_long else self._by_title.get(clean(name).casefold(), [])

    def read_list(self, path: Path) -> tuple[list[str], list[str]]:
        """Read a file with an id or a title on each line. Return its items, and the other lines.

        A line may be a spreadsheet's row, and a title may be written in any of the usual ways.
        """
        from edge_rec.lists.title_index import TitleIndex

        index = cache(lambda: TitleIndex(self._catalog.titles))

        def find_cell(cell: str) -> list[int]:
            if (found := self.find(cell) or self.find(plain_id(cell) or cell)) or cell.isdigit():
                return found
            titles = index().exact(cell)
            return self._by_title[titles[0].casefold()] if len(titles) == 1 else []

        def find_line(line: str) -> list[int]:
            if found := self.find(line):
                return found
            rows = (next(csv.reader([line[:10_000]], delimiter=mark)) for mark in "\t,;")
            for first, *others in ([cell for cell in row if cell.strip()] or [""] for row in rows):
                if numbers := self._find_row(first, others) if others else find_cell(first):
                    return numbers
            return []

        lines = map(str.strip, read_text(path).split("\n"))
        found = {line: find_line(line) for line in lines if line.strip(",;\t\0\x1a ")}
        unknown = [line for line, numbers in found.items() if not numbers]
        if unknown and len(unknown) == len(found):
            raise UserError(
                f"No line of {path} is an id or a title in the catalogue. The first is "
                f"{unknown[0][:80]!r}, and the ids look like {self._catalog.ids[0]!r}. Put one id "
                "or title on each line."
            )
        if not found:
            log.warning("%s is empty, so it names no item.", path)
        if unknown:
            log.warning("%d lines of %s name no item, such as %r.", len(unknown), path, unknown[0])
        return [self._catalog.ids[n] for numbers in found.values() for n in numbers], unknown

    def _find_row(self, first: str, others: list[str]) -> list[int]:
        """Return the item of a row that holds its id and then its title."""
        number = self._catalog.number_of.get(plain_id(first) or first)
        title = None if number is None else self._catalog.titles[number].casefold()
        is_titled = any(clean(cell).casefold() == title for cell in others)
        return [number] if number is not None and is_titled else []

    def suggestions(self, name: str) -> list[str]:
        """Return the titles most like a name that is not in the catalogue."""
        from rapidfuzz import fuzz, process

        query = clean(name[:_LONGEST_NAME]).casefold()
        if query.isdigit():  # An id that is one digit off is simply another item.
            return []
        # The whole and the best-matching part count alike: people type the start of a long title.
        nearest = process.extract(
            query,
            list(self._by_title),
            scorer=lambda a, b, **_: (fuzz.ratio(a, b) + fuzz.partial_ratio(a, b)) / 2,
            limit=_SUGGESTIONS,
            score_cutoff=_LEAST_SIMILARITY,
        )
        return [self._catalog.titles[self._by_title[title][0]] for title, _, _ in nearest]
