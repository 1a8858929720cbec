"""The catalogue: every item that can be recommended, with its tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger]


@dataclass(frozen=True, eq=False)
class TokenLists:
    """Many short lists of token ids, held end to end: list i is tokens[starts[i]:starts[i+1]]."""

    tokens: Ints
    starts: Ints

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> "TokenLists":
        starts = np.cumsum([0, *map(len, lists)])
        return cls(np.fromiter(chain.from_iterable(lists), np.int64), starts)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> list[int]:
        return self.tokens[self.starts.item(index) : self.starts.item(index + 1)].tolist()

    @cached_property
    def lengths(self) -> Ints:
        return np.diff(self.starts)


@dataclass(frozen=True, eq=False)
class Catalog:
    ids: Sequence[str]
    titles: Sequence[str]
    """Empty strings where the dataset has none."""
    paths: TokenLists
    """What the model must write to answer with each item, terminator included."""
    popularity: Ints
    """How often each item occurs in the training part."""

    @cached_property
    def number_of(self) -> dict[str, int]:
        return {item: number for number, item in enumerate(self.ids)}

    def __contains__(self, item: str) -> bool:
        return item in self.number_of

    def numbers(self, items: Iterable[str]) -> list[int]:
        """Each item's place in the catalogue."""
        return [self.number_of[item] for item in items]
