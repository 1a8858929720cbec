"""The catalogue: every item that can be recommended, with its tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger]


def _none() -> Ints:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class TokenLists:
    """Many lists of token ids end to end: list i is tokens[starts[i]:starts[i+1]]."""

    tokens: Ints
    starts: Ints

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> "TokenLists":
        starts = np.cumsum([0, *map(len, lists)])
        return cls(np.fromiter(chain.from_iterable(lists), np.int64), starts)

    def __add__(self, other: "TokenLists") -> "TokenLists":
        starts = np.append(self.starts, self.starts[-1] + other.starts[1:])
        return TokenLists(np.append(self.tokens, other.tokens), starts)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def where(self, kept: NDArray[np.bool_]) -> "TokenLists":
        """Return the same lists with only the tokens that are `kept`."""
        return TokenLists(self.tokens[kept], np.append(0, kept.cumsum())[self.starts])

    @property
    def depths(self) -> Ints:
        """Return each token's place in its list."""
        return np.arange(len(self.tokens)) - self.starts[:-1].repeat(self.lengths)

    def __getitem__(self, index: int) -> list[int]:
        return self.tokens[self.starts.item(index) : self.starts.item(index + 1)].tolist()

    @cached_property
    def lengths(self) -> Ints:
        return np.diff(self.starts)


@dataclass(frozen=True, eq=False)
class Catalog:
    ids: Sequence[str]
    titles: Sequence[str]
    """A title is empty where the dataset has none."""
    paths: TokenLists
    """What the model must write to answer with each item, terminator included."""
    popularity: Ints
    """How often each item occurs in the training part."""
    withdrawn: Ints = field(default_factory=_none)
    """The items that may stand in a history, but are never recommended."""
    added: Ints = field(default_factory=_none)
    """The numbers of the items that `update` added, which the model never saw."""
    floors: Ints = field(default_factory=_none)
    """The least probability of each added code's last token, in thousandths."""

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """Return each item's count, for shares of a probability. One that never occurs has ½."""
        return np.maximum(self.popularity, 0.5)

    @cached_property
    def number_of(self) -> dict[str, int]:
        return {item: number for number, item in enumerate(self.ids)}

    def __contains__(self, item: str) -> bool:
        return item in self.number_of

    def numbers(self, items: Iterable[str]) -> list[int]:
        """Return each item's place in the catalogue."""
        return [self.number_of[item] for item in items]

    def known_numbers(self, items: Iterable[str]) -> list[int]:
        """Return the places of those items that the catalogue has."""
        return [self.number_of[item] for item in items if item in self.number_of]

    def most_popular(self, barred: NDArray[np.bool_], k: int) -> list[tuple[int, float]]:
        """Return the k most popular items that are allowed, each with the log of its share."""
        counts, allowed = self.popularity + 1, ~barred
        allowed[self.withdrawn] = False
        order = (-counts).argsort(kind="stable")
        best = order[allowed[order]][:k]
        return list(zip(best.tolist(), np.log(counts[best] / counts.sum()).tolist(), strict=True))
