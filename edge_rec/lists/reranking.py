"""Asks a model to order candidates in text, and reads its answer, as LLMRank does."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from rapidfuzz.distance import LCSseq

from edge_rec.core.errors import UserError
from edge_rec.lists.matching import KINDS, MatchedList
from edge_rec.prompts.encoding import Tokenizer, continuing, from_start
from edge_rec.prompts.example import CANDIDATES
from edge_rec.prompts.spec import BOUGHT, SLOT

RERANK_REQUEST = (
    f"{BOUGHT}\nItems that they might buy next:\n{CANDIDATES}\n\nOrder these by how likely the "
    "customer is to buy them next, best first. Answer with a numbered list of titles."
)
_SLOTS = re.compile(f"{re.escape(SLOT)}|{re.escape(CANDIDATES)}")
_NUMBER = re.compile(r"^\d+\. ")
_HEADING = "candidate movies:"
"""LLMRank passes over a line that ends so, which could otherwise hold a short title."""
_LEAST_IN_COMMON = 0.9
_MOVED_ARTICLE = re.compile(r"^(.+), (The|A)(?=(?: \(\d{4}\))?$)")


def with_articles_first(titles: Mapping[str, str]) -> dict[str, str]:
    """Write "Matrix, The" as "The Matrix". LLMRank moves only these two articles."""
    return {item: _MOVED_ARTICLE.sub(r"\2 \1", title) for item, title in titles.items()}


@dataclass(frozen=True)
class Reranking:
    template: str
    titles: Mapping[str, str]
    history: int
    candidates: int
    limits_tokens: bool = True

    def __post_init__(self) -> None:
        if sorted(_SLOTS.findall(self.template)) != [CANDIDATES, SLOT]:
            raise UserError(f"The prompt must hold {SLOT} and {CANDIDATES}, each exactly once.")

    def shown(self, candidates: Sequence[str] | None) -> dict[str, str]:
        """Return the titles of the candidates. `time` gives none, and any will do for it."""
        items = islice(self.titles, self.candidates) if candidates is None else candidates
        return {item: self.titles[item] for item in items if item in self.titles}

    def request(self, history: Sequence[str], candidates: Sequence[str] | None) -> str:
        """Return the request, with each slot as Python prints a list of numbered titles."""
        slots = {SLOT: history[-self.history :], CANDIDATES: [*self.shown(candidates)]}

        def printed(slot: re.Match[str]) -> str:
            return str([f"{n}. {self.titles[item]}" for n, item in enumerate(slots[slot[0]])])

        return _SLOTS.sub(printed, self.template)


def request_tokens(request: str, tokenizer: Tokenizer) -> list[int]:
    """Return the request as a user's turn. A control token's text in a title stays text."""
    chat = tokenizer.chat
    before, _, after = (chat.wrap(SLOT) if chat else SLOT).partition(SLOT)
    if tokenizer.encode([request], control=False) == tokenizer.encode([request], control=True):
        return from_start(before + request + after, tokenizer)
    [body] = continuing("\n", [request], tokenizer, control=False)
    [end] = continuing("a", [after], tokenizer, control=True)
    return from_start(before, tokenizer) + body + end


def read_order(text: str, candidates: Mapping[str, str], history: Sequence[str]) -> MatchedList:
    """Give each line the first candidate whose title fits it. Other lines take no rank."""
    counts = dict.fromkeys(KINDS, 0)
    items, exact, written = list[str](), list[str](), list[str | None]()
    for line in text.split("\n"):
        if not line or line.endswith(_HEADING):
            continue
        name = _NUMBER.sub("", line)
        item = next((item for item, title in candidates.items() if _fits(name, title)), None)
        if item is None or item in items:
            counts["repeated" if item else "unknown"] += 1
            written += [None] * (name != line)
            continue
        is_exact = name == candidates[item]
        counts["exact" if is_exact else "fuzzy"] += 1
        items.append(item)
        written.append(item)
        exact += [item] * is_exact
    return MatchedList(items, written, exact, counts, len(set(history).intersection(items)))


def _fits(name: str, title: str) -> bool:
    """Tell whether either holds the other, or nine tenths of the title are in the name in order."""
    if title in name or name in title:
        return True
    return LCSseq.similarity(name, title) > _LEAST_IN_COMMON * len(title)
