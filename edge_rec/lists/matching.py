"""Match a list in free text to catalogue items, for `score`, `eval URL` and `--search list`."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from edge_rec.lists.answers import PLAIN, Block, blocks_in, without_thoughts
from edge_rec.lists.entries import is_full_name, is_lead_in, mentions, readings, split_at_cues
from edge_rec.lists.title_index import TitleIndex

KINDS = ("exact", "fuzzy", "unknown", "ambiguous", "repeated")

_BETWEEN_ENTRIES = re.compile(
    r"([,;、]\s*(?:and\s+|or\s+)?|\s+(?:and|[|>])\s+|: |(?<=[》」』])[和与及或とや ]?(?=[《「『]))"
)
_AUTHOR = re.compile(r"(?: [Bb]y | [-–—] )(?=([^:()\d–—]{2,60}?)(?:$| \(|: ))(?!.{,60} (?:by|-) )")
_SENTENCE_END = re.compile(r"(?: \w+|[^\x00-\u303f])[.!?]$")
_MOST_PARTS, _MOST_PARTS_A_TITLE, _MOST_INLINE_LINES = 200, 10, 3
_JUDGED_ENTRIES = 20
"""How many entries of each list in an answer are matched, to choose between those lists."""
_CODE_TOKEN = re.compile(r"<[^<>\s]+>")


@dataclass(frozen=True)
class MatchedList:
    items: list[str]
    """Distinct catalogue items. An unknown, ambiguous or repeated entry takes no rank."""
    written: list[str | None]
    """The list with ranks as written, in which such an entry keeps its place as None."""
    exact_items: list[str]
    """The list that there would be without fuzzy matches."""
    counts: dict[str, int]
    """How many entries were of each of the KINDS."""
    seen: int
    """How many of the exact and fuzzy entries name an item of the user's history."""
    groups: Sequence[tuple[str, ...]] = ()
    """For each entry as written, the items that have its code or title."""


class _Match(NamedTuple):
    kind: str
    items: tuple[str, ...] = ()
    """Items that share a title or a code follow each other, as in search."""
    rest: str = ""


class Matcher:
    """Reads lists of titles, or of codes. Each of the `codings` gives items their code's tokens."""

    def __init__(self, titles: Mapping[str, str], *codings: Mapping[str, Sequence[str]]) -> None:
        self._by_title, self._by_code = (defaultdict[str, list[str]](list) for _ in range(2))
        for item, title in titles.items():
            self._by_title[title].append(item)
        codes = [pair for coding in codings for pair in coding.items()]
        for item, code in codes:
            self._by_code["".join(code)].append(item)
        self._first_tokens = {code[0] for _, code in codes if code}
        self._index = TitleIndex(self._by_title)
        self._leading_title = lru_cache(2**16)(self._find_leading_title)

    def match(
        self, text: str, k: int, history: Collection[str] = (), excluded: Collection[str] = ()
    ) -> MatchedList:
        """Read the first `k` entries of the list that an answer recommends."""
        seen = frozenset(history)
        matches = self._code_matches(text)[:k] or [
            self._match_entry(entry, seen) for entry in self._entries(text, seen, k)
        ]
        counts, named = Counter[str](), dict[tuple[str, ...], None]()
        written: list[str | None] = []
        for kind, items, _ in matches:
            is_repeat = items in named
            counts["repeated" if is_repeat else kind] += 1
            written += [item for item in items if item not in excluded and not is_repeat] or [None]
            named |= {items: None} if items else {}
        exact = dict.fromkeys(i for kind, items, _ in matches if kind == "exact" for i in items)
        return MatchedList(
            items=[item for item in written if item is not None][:k],
            written=written[:k],
            exact_items=[item for item in exact if item not in excluded][:k],
            counts={kind: counts[kind] for kind in KINDS},
            seen=sum(not seen.isdisjoint(items) for items in named),
            groups=[match.items for match in matches],
        )

    def items_named(self, name: str) -> Sequence[str]:
        """Return the items that have exactly this code or title."""
        if coded := self._by_code.get("".join(name.split())):
            return coded
        found = self._index.exact(name)
        return self._by_title[found[0]] if len(found) == 1 else ()

    def _code_matches(self, text: str) -> list[_Match]:
        """Match the answer's semantic codes, if it has any. A first-level token begins each."""
        text, codes, end = without_thoughts(text) if self._by_code else "", list[str](), 0
        for token in _CODE_TOKEN.finditer(text):
            follows = codes and not text[end : token.start()].strip(" ")
            if token[0] in self._first_tokens or ("_" in token[0] and not follows):
                codes.append(token[0])
            elif follows and "_" in token[0] and "|" not in token[0]:
                codes[-1] += token[0]
            end = token.end()
        found = [tuple(self._by_code.get(code, ())) for code in codes if "|" not in code]
        return [_Match("exact" if items else "unknown", items) for items in found] * any(found)

    def _entries(self, text: str, seen: frozenset[str], k: int) -> list[str]:
        """Choose the recommended list among an answer's remarks, recaps and drafts."""
        blocks = blocks_in(text)
        for block in blocks:
            if block.style == PLAIN:
                block.entries = self._plain_entries(block.entries)
        named = {
            block: [
                match.items
                for entry in block.entries[:_JUDGED_ENTRIES]
                if (match := self._match_entry(entry, seen)).kind != "unknown"
            ]
            for block in blocks
        }

        def preference(block: Block) -> tuple[object, ...]:
            items, role = named[block], block.role
            is_marked, is_answer = block.style != PLAIN, role in ("answer", "final")
            is_recap = not is_answer and bool(items) and all(map(seen.intersection, items))
            return (
                role != "aside" and (bool(items) or (is_marked and is_answer)),
                bool(items),
                role != "extra",
                not is_recap,
                is_marked,
                role == "final" and 1 + order[block],
                is_answer,
            )

        order = {block: number for number, block in enumerate(blocks)}
        if (first := max(blocks, key=preference, default=None)) is None:
            return []
        # A list may go on under further headings, such as one for each genre.
        later = [b for b in blocks[order[first] + 1 :] if b.style == first.style]
        more = [b for b in later if named[b] and b.role != "aside"]
        return self._with_authors_marked([e for b in (first, *more) for e in b.entries][:k])

    def _with_authors_marked(self, entries: list[str]) -> list[str]:
        """Write "Title - Name" and "Title by Name" as "Title, by Name", if most entries are so.

        In one entry alone, the name could be the end of a title that the catalogue lacks.
        """
        tails = [found[1] for entry in entries if (found := _AUTHOR.search(entry))]
        names = [t for t in tails if is_full_name(t) and not self._index.has_part(t)]
        if 2 * sum(not name.startswith(("The ", "A ")) for name in names) <= max(len(entries), 4):
            return entries
        unknown = {entry for entry in entries if self._leading_title(entry).kind == "unknown"}
        return [_AUTHOR.sub(", by ", e, 1) if e in unknown else e for e in entries]

    def _plain_entries(self, lines: list[str]) -> list[str]:
        """Split the lines that list several titles, and drop the sentences around a list."""
        if len(lines) <= _MOST_INLINE_LINES:
            lines = [entry for line in lines for entry in self._between_commas(line) or [line]]
        sentences = filter(_SENTENCE_END.search, lines)
        talk = {line for line in sentences if self._leading_title(line).kind == "unknown"}
        return [line for line in lines if line not in talk] or lines

    def _between_commas(self, line: str) -> list[str]:
        """Split "Try these: A, B and C." into its entries, if at least two of them are titles."""
        parts = _BETWEEN_ENTRIES.split(line)[:_MOST_PARTS]  # Each text, and what follows it.
        if len(parts) == 1 or self._index.exact(line):
            return []
        found, start, titles = list[str](), 0, 0
        while start < len(parts):
            ends = range(start + 1, min(len(parts), start + 2 * _MOST_PARTS_A_TITLE) + 1, 2)
            whole = (end for end in ends[::-1] if self._index.exact("".join(parts[start:end])))
            if end := next(whole, 0):
                titles += parts[end : end + 1] != [": "]
            end = end or start + 1
            if parts[end : end + 1] == [": "] and found:  # An unknown subtitle follows.
                end += 2
            if parts[end : end + 1] != [": "]:
                found.append("".join(parts[start:end]))
            start = end + 1
        return found if titles > 1 else []

    def _match_entry(self, entry: str, seen: frozenset[str]) -> _Match:
        """Match an entry's title, unless that is a seen item which only introduces another."""
        leading = self._leading_title(entry)
        if leading.kind != "unknown" and seen.isdisjoint(leading.items):
            return leading
        for before, after in split_at_cues(leading.rest if leading.items else entry):
            other = self._leading_title(after)
            is_introduced = leading.items or is_lead_in(before) or seen & self._mentioned(before)
            if is_introduced and other.items and seen.isdisjoint(other.items):
                return other._replace(kind="fuzzy")
        names_another = self._mentioned(leading.rest) - seen - {*leading.items}
        return _Match("ambiguous") if names_another else leading

    def _mentioned(self, text: str) -> set[str]:
        titles = (title for phrase in mentions(text) for title in self._index.exact(phrase))
        return {item for title in titles for item in self._by_title[title]}

    def _find_leading_title(self, entry: str) -> _Match:
        options = list(dict.fromkeys(readings(entry)))
        certain = [option for option in options if not option.is_guess]
        guesses = [option for option in options if option.is_guess]
        for kind, find, group in (
            ("exact", self._index.exact, certain),
            ("fuzzy", self._index.exact, guesses),
            ("fuzzy", self._index.fuzzy, sorted(certain, key=lambda option: not option.rest)),
            ("fuzzy", self._index.fuzzy, [guess for guess in guesses if not guess.may_be_variant]),
        ):
            for title, rest, _ in group:
                if len(found := find(title)) == 1:
                    if " by " in rest[:5] and " by " in found[0].removeprefix(title):
                        break  # It is by someone else.
                    return _Match(kind, tuple(self._by_title[found[0]]), rest)
                if found:
                    return _Match("ambiguous")
        return _Match("unknown")
