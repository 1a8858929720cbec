"""For new items: the old ones that are most like them, and unused codes beside those."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.catalog import Ints

Token = TypeVar("Token", int, str)

_NEIGHBOURS, _AT_ONCE = 10, 256
_SHARPNESS = 10.0
"""A neighbour's weight is the softmax of its cosine times this."""


class Neighbours(NamedTuple):
    """Both arrays are (new items, neighbours), nearest first."""

    numbers: Ints
    weights: NDArray[np.float32]


def by_text(old: list[str], new: list[str], embedder: str | None = None) -> Neighbours:
    """Find the nearest old texts by `embedder`, or else by TF-IDF, which needs no download."""
    if embedder:
        from edge_rec.training.embeddings import text_vectors

        return _nearest(text_vectors(old + new, embedder), len(old))
    from sklearn.feature_extraction.text import TfidfVectorizer

    parts = TfidfVectorizer(
        analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True, dtype=np.float32
    )
    return _nearest(parts.fit_transform(old + new), len(old))


def neighbours_in(dataset: Dataset, old: list[str], new: list[str]) -> Ints:
    """Find neighbours by title if all items have one, and otherwise by co-occurrence."""
    if all(map(dataset.titles.get, old + new)):
        titles = [dataset.titles[item] for item in old + new]
        return by_text(titles[: len(old)], titles[len(old) :]).numbers
    from edge_rec.training.embeddings import cooccurrence_vectors

    place = {item: number for number, item in enumerate(dataset.items)}
    vectors = cooccurrence_vectors(dataset, 0)[[place[item] for item in old + new]]
    return _nearest(vectors, len(old)).numbers


def _nearest(vectors: Any, old: int) -> Neighbours:
    """Find neighbours among unit `vectors`, dense or sparse, of which the old ones come first."""
    numbers, cosines, among = [], [], vectors[:old].T
    for start in range(old, vectors.shape[0], _AT_ONCE):
        every = vectors[start : start + _AT_ONCE] @ among
        every = every if isinstance(every, np.ndarray) else every.toarray()
        numbers.append((-every).argsort(axis=1, kind="stable")[:, :_NEIGHBOURS])
        cosines.append(np.take_along_axis(every, numbers[-1], 1))
    weights = np.exp(_SHARPNESS * np.concatenate(cosines))
    return Neighbours(np.concatenate(numbers), weights / weights.sum(1, keepdims=True))


def unused_codes(
    used: Sequence[tuple[Token, ...]], neighbours: Iterable[Sequence[tuple[Token, ...]]]
) -> list[tuple[Token, ...]]:
    """Return for each new item a neighbour's code, with the commonest last token that is free.

    If every neighbour's are taken, a token before the last changes too.
    """
    taken, made = set(used), []
    counts = Counter((level, token) for code in used for level, token in enumerate(code))
    by_level: dict[int, list[Token]] = {}
    for (level, token), _ in counts.most_common():
        by_level.setdefault(level, []).append(token)

    def beside(codes: Sequence[tuple[Token, ...]]) -> Iterator[tuple[Token, ...]]:
        for changed, code in product(range(1, 1 + len(by_level)), codes):
            start = code[:-changed]
            for ending in product(*(by_level[level] for level in range(len(start), len(code)))):
                yield start + ending

    for codes in neighbours:
        if (free := next((code for code in beside(codes) if code not in taken), None)) is None:
            raise UserError("Every code that this model can write is in use. Train a new model.")
        taken.add(free)
        made.append(free)
    return made
