"""The public Python API: a GGUF file as a recommender."""

import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from edge_rec.core.errors import UserError
from edge_rec.core.machine import default_threads
from edge_rec.lists.lookup import Lookup
from edge_rec.runtime.engines.base import Engine
from edge_rec.runtime.files.bundle import is_synthetic, read_prompter
from edge_rec.runtime.files.checksum import check_weights
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.files.pinned import PinnedFile
from edge_rec.runtime.options import EngineName, ScoringName, ServingOptions, chosen_scoring
from edge_rec.runtime.search.searcher import Recommendation, Request, Searcher
from edge_rec.runtime.threads import IdleCores, worthwhile_threads

Names = Iterable[str | int]

_LARGEST_K, _LARGEST_K_OF_ONE_TOKEN = 2_000, 25_000
_THREADED_PROCESSES: set[int] = set()


@dataclass(frozen=True)
class Recommendations:
    """This is one answer. Iterating over it gives its items."""

    items: list[Recommendation]
    """They come best first, and are fewer than `k` only if no more are allowed."""
    unknown: list[str]
    """These are the names, in the history or in either list, that are not in the catalogue."""
    fallback: bool
    """This is set if no known item was in the history, so that these are the most popular."""
    dropped: int
    """This tells how many of the history's recent items did not fit the prompt."""

    def __iter__(self) -> Iterator[Recommendation]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Recommendation:
        return self.items[index]


@dataclass(frozen=True)
class CachedNames:
    """This holds names that come with every request, so that they are looked up only once."""

    names: list[str]
    more: Names = ()
    """These are a request's own names."""
    resolved: list[tuple[NDArray[np.bool_], list[str]]] = field(default_factory=list)

    def __iter__(self) -> Iterator[str | int]:
        return chain(self.names, self.more)


class Recommender:
    """This loads a file that `edge-rec convert` wrote, and answers many requests.

    With the same arguments, it gives the lists that `edge-rec eval` scores. A history
    that extends the one before costs only its new items. Threads may share one recommender, and
    take turns. Without `threads`, their number suits the model's size and the machine's load.
    Bad input raises `UserError`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        engine: EngineName | None = None,
        threads: int | None = None,
        beams: int = 20,
        scoring: ScoringName | None = None,
        length_penalty: float = 0.0,
        prior_weight: float = 0.0,
    ) -> None:
        if engine not in (None, "llama", "ggml"):
            raise UserError(f"The engine is llama or ggml, not {engine!r}.")
        if scoring not in (None, "catalogue", "plain"):
            raise UserError(f"The scoring is catalogue or plain, not {scoring!r}.")
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"The model must be the path of a GGUF file, not {path!r}.")
        serving = ServingOptions(
            engine,
            None if threads is None else _count("threads", threads),
            _count("beams", beams),
            length_penalty=_number("length_penalty", length_penalty, 4),
            prior_weight=_number("prior_weight", prior_weight, 1),
        )
        self._idle = IdleCores() if threads is None else None
        self._pinned = PinnedFile(Path(path))
        self._unpin = weakref.finalize(self, self._pinned.close)
        self._file = read_gguf(Path(path), self._pinned.source)
        check_weights(self._file, read_all=self._pinned.is_copy)
        self._prompter = read_prompter(self._file)
        titles = self._prompter.spec.item_format == "title"
        corrected = bool(serving.length_penalty or serving.prior_weight)
        serving = replace(
            serving, scoring=chosen_scoring(scoring, corrected=corrected, titles=titles)
        )
        if serving.scoring == "catalogue" and not self._prompter.catalog.fit:
            from edge_rec.runtime.search.fitting import (
                fitted_to_file,
            )  # Few files need its imports.

            _check_not_forked(serving)
            self._prompter = fitted_to_file(self._file, self._prompter, None, serving)
        self._catalog = self._prompter.catalog
        self._lookup, self._lock = Lookup(self._catalog), threading.Lock()
        self._largest_k = (
            _LARGEST_K_OF_ONE_TOKEN if self._prompter.longest_path == 1 else _LARGEST_K
        )
        self.synthetic = is_synthetic(self._file)
        """This tells whether the catalogue is the generated `shop`."""
        if threads is None:
            tokens = 1 if self._prompter.longest_path == 1 else serving.beams
            weights = sum(math.prod(tensor.shape) for tensor in self._file.tensors.values())
            serving = replace(
                serving, threads=min(default_threads(), worthwhile_threads(weights * tokens))
            )
        self._open(serving)

    def _open(self, serving: ServingOptions) -> None:
        self._pinned.check(reopening=True)
        _check_not_forked(serving)
        self._searcher = Searcher(self._file, self._prompter, serving, remember=True)
        self._release = weakref.finalize(self, _close_engine, self._searcher.engine, os.getpid())
        self._release.atexit = False  # Another thread may still be inside the engine then.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model. This also happens when the recommender is garbage-collected."""
        with self._lock:
            self._release()
            self._unpin()

    def recommend(
        self,
        history: Names,
        k: int = 10,
        *,
        exclude_seen: bool = False,
        allowed: Names | None = None,
        excluded: Names = (),
    ) -> Recommendations:
        """Return the top `k` items after a history of ids or titles, oldest first.

        `allowed` (such as what is in stock), `excluded` and `exclude_seen` act inside the
        search, so `k` items still come back. Unknown names are skipped and reported.
        """
        k, unknown = min(_count("k", k), len(self._catalog.ids)), list[str]()
        seen = self._find("history", history, unknown)
        barred = (
            np.zeros(len(self._catalog.ids), bool)
            if allowed is None
            else ~self._named("allowed", allowed, unknown)
        )
        barred |= self._named("excluded", excluded, unknown)
        for items in seen if exclude_seen else ():
            barred[items] = True
        if k > self._largest_k and np.count_nonzero(~barred) > self._largest_k:
            raise UserError(f"k is at most {self._largest_k:,} for this model.")
        k = min(k, self._largest_k)
        _check_not_forked(self._searcher.serving)
        with self._lock:
            if not self._release.alive:
                raise UserError("This recommender is closed.")
            if not seen:
                return Recommendations(self._most_popular(barred, k), unknown, True, 0)
            if k > max((serving := self._searcher.serving).k, serving.beams):
                release_smaller = self._release
                self._open(replace(serving, k=k))
                release_smaller()
            if self._idle and serving.threads:
                self._searcher.engine.use_threads(min(serving.threads, self._idle.count()))
            request = Request([items[0] for items in seen], barred.nonzero()[0].tolist())
            self._pinned.check()
            [ranking] = self._searcher.search([request], k)
            self._pinned.check()
        return Recommendations(ranking.items, unknown, False, ranking.prompt.dropped)

    def suggest(self, name: str) -> list[str]:
        """Return up to three titles that a person may have meant by `name`."""
        return self._lookup.suggestions(name)

    def _named(self, what: str, names: Names, unknown: list[str]) -> NDArray[np.bool_]:
        """Tell whether each item of the catalogue is among the names."""
        named = np.zeros(len(self._catalog.ids), bool)
        if isinstance(names, CachedNames):
            if not names.resolved:
                missing: list[str] = []
                names.resolved.append((self._named(what, names.names, missing), missing))
            named |= names.resolved[0][0]
            unknown += names.resolved[0][1]
            names = names.more
        for items in self._find(what, names, unknown):
            named[items] = True
        return named

    def _find(self, what: str, names: Names, unknown: list[str]) -> list[list[int]]:
        """Return the items that each known name stands for. The others are added to `unknown`."""
        if isinstance(names, str | bytes | dict) or not isinstance(names, Iterable):
            raise UserError(f"{what} must be a list of ids or titles.")
        found = []
        for name in names:
            if isinstance(name, bool) or not isinstance(name, str | int | np.integer):
                raise UserError(f"{what} must hold ids or titles, not a {type(name).__name__}.")
            if items := self._lookup.find(str(name)):
                found.append(items)
            else:
                unknown.append(str(name))
        return found

    def _most_popular(self, barred: np.ndarray, k: int) -> list[Recommendation]:
        catalog = self._catalog
        return [
            Recommendation(catalog.ids[i], catalog.titles[i], s)
            for i, s in catalog.most_popular(barred, k)
        ]


def _count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise UserError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def _number(name: str, value: object, most: float) -> float:
    if not isinstance(value, int | float | np.number) or not 0 <= float(value) <= most:
        raise UserError(f"{name} must be a number from 0 to {most}, not {value!r}.")
    return float(value)


def _check_not_forked(serving: ServingOptions) -> None:
    """Refuse a forked child, which lacks its parent's threads and would wait for them for ever."""
    if serving.threads != 1:
        _THREADED_PROCESSES.add(os.getpid())
        if len(_THREADED_PROCESSES) > 1:
            raise UserError(
                "This process was forked from one whose Recommender had started threads. Start "
                "it with multiprocessing's spawn method, or use threads=1."
            )


def _close_engine(engine: Engine, owner: int) -> None:
    if os.getpid() == owner:
        engine.close()
