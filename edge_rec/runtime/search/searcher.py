"""An engine and a catalogue, ready to turn histories into top-K lists."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from edge_rec.prompts.catalog import Catalog
from edge_rec.prompts.prompter import Prompt, Prompter
from edge_rec.prompts.trie import Allowed
from edge_rec.runtime.engines import open_engine
from edge_rec.runtime.engines.base import START, CacheFull, Capacity
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.base import Query, SearchResult, TrieSearch
from edge_rec.runtime.search.beam import BeamSearch
from edge_rec.runtime.search.best_first import BestFirstSearch
from edge_rec.runtime.search.one_token import OneTokenSearch
from edge_rec.runtime.search.paths import PromptState, score_item
from edge_rec.runtime.search.tasks import SearchTask, run_batched
from edge_rec.scoring.fit import ScoringFit
from edge_rec.scoring.scorer import CatalogueScorer, PlainScorer

_FIRST_TOKENS, _USUAL_SEARCH_TOKENS = 512, 128
"""The cache starts small. One for the longest possible request can be as large as the model."""


@dataclass(frozen=True)
class Recommendation:
    id: str
    title: str
    score: float
    """This is the item's log-probability, after any length penalty and prior weight."""


class Request(NamedTuple):
    """A history, which must not be empty, and its filter, both in catalogue numbers."""

    history: Sequence[int]
    excluded: Sequence[int] = ()
    prompt: Prompt | None = None
    """If set, it is read in place of the history's prompt."""
    target: int | None = None
    """If set, the list is right only down to this item, and may be empty if it is a miss."""


@dataclass(frozen=True)
class Ranking:
    items: list[Recommendation]
    found: SearchResult
    """Its paths are distinct. Several items can share one."""
    prompt: Prompt
    query: Query
    prompt_seconds: float


def recommendations(catalog: Catalog, scored: Iterable[tuple[int, float]]) -> list[Recommendation]:
    return [
        Recommendation(catalog.ids[item], catalog.titles[item], score) for item, score in scored
    ]


def search_for(prompter: Prompter, fit: ScoringFit, serving: ServingOptions) -> TrieSearch:
    """Return the search that suits the scoring and the catalogue."""
    if serving.scoring == "catalogue":
        at_forks = CatalogueScorer(prompter.catalog, fit, by_answer=serving.by_answer)
        return BestFirstSearch(at_forks, serving)
    scorer = PlainScorer(prompter, fit.plain, by_answer=serving.by_answer)
    needs_beam = serving.prior_weight or scorer.shares.of_items.any() or not serving.shortcuts
    if prompter.longest_path == 1 and not needs_beam:
        return OneTokenSearch(scorer, serving)
    return BeamSearch(scorer, serving, prompter.blank)


class Searcher:
    """Ranks the catalogue, for up to `serving.batch` lists of up to `serving.k` items at once.

    With `remember`, a history that extends the one before is not read again. Its scores then
    depend on that one by their rounding, which is why evaluation does without. Requests may bring
    prompts of their own, of up to `own_tokens`.
    """

    def __init__(
        self,
        file: GgufFile,
        prompter: Prompter,
        fit: ScoringFit,
        serving: ServingOptions,
        *,
        remember: bool = False,
        own_tokens: int = 0,
    ) -> None:
        self.prompter, self.serving, self._remember = prompter, serving, remember
        self._search = search_for(prompter, fit, serving)
        longest, users = max(prompter.longest_prompt, own_tokens), serving.batch
        each = self._search.capacity(longest, prompter.longest_path)
        capacity = Capacity(
            each.tokens * users, each.branches * users, _FIRST_TOKENS * users, users
        )
        self.engine = open_engine(file, capacity, serving, self._search.scorer.among)
        self._opening = prompter.pieces.opening if serving.shortcuts and not own_tokens else []
        self._latest: list[int] = []
        """If it is to be remembered, the prompt that the engine's first nodes hold."""
        self._make_room(users * len(self._opening))

    def _make_room(self, tokens: int) -> None:
        """Grow the cache if it must, and read the template's opening into a new one."""
        self.engine.grow(tokens)
        if not self.engine.next_node:
            self._latest = []
            if self._opening:
                self.engine.follow(self._opening, START, np.empty(0, np.int64))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.close()

    def serves(self, k: int) -> bool:
        """Tell whether the engine has room for a list of k items."""
        return k <= max(self.serving.k, self.serving.beams)

    def answer(self, request: Request, k: int) -> tuple[list[Recommendation], Prompt]:
        [ranking] = self.search([request], k)
        return ranking.items, ranking.prompt

    def search(self, requests: Sequence[Request], k: int) -> list[Ranking]:
        """Return each request's top k. If the cache overflows, it grows and they start again."""
        engine = self.engine
        prompts = [each.prompt or self.prompter.prompt(each.history) for each in requests]
        each = max(_USUAL_SEARCH_TOKENS, self.prompter.longest_path)
        tokens = self.serving.batch * max(len(prompt.tokens) + each for prompt in prompts)
        while True:
            self._make_room(tokens)
            try:
                return self._rank(requests, prompts, k)
            except CacheFull:
                if engine.cells >= engine.capacity.tokens:
                    raise
                tokens = engine.cells * 3 // 2

    def _rank(self, requests: Sequence[Request], prompts: list[Prompt], k: int) -> list[Ranking]:
        began, queries = time.perf_counter(), []
        for request, read in zip(requests, self._read([p.tokens for p in prompts]), strict=True):
            scorer = self._search.scorer.after(request.history)
            allowed = Allowed(scorer.trie, request.excluded)
            queries.append(Query(read.scored_by(scorer), scorer, allowed, request.target))
        seconds, rankings = time.perf_counter() - began, []
        results = self._search.top_paths(self.engine, queries, k)
        for found, query, prompt in zip(results, queries, prompts, strict=True):
            scored = query.scorer.shares.best_items(found.paths, query.allowed, k)
            items = recommendations(self.prompter.catalog, scored)
            found = replace(found, paths=found.paths[:k])
            rankings.append(Ranking(items, found, prompt, query, seconds))
        return rankings

    def _read(self, prompts: list[list[int]]) -> list[PromptState]:
        known = self._known(prompts[0])
        self._latest = []  # In case the engine is interrupted.
        self.engine.rewind(known)
        read = self._search.read(self.engine, prompts, known)
        if self._remember and len(prompts) == 1:
            self._latest = prompts[0]
        return read

    def _known(self, prompt: list[int]) -> int:
        """Return how many of a prompt's first tokens need no reading."""
        latest = self._latest
        before_closing = latest[: len(latest) - len(self.prompter.pieces.closing)]
        if len(prompt) > len(latest) > 0:
            for start in (latest, before_closing):
                if prompt[: len(start)] == start:
                    return len(start)
        return len(self._opening)

    def path_rank(self, item: int, ranking: Ranking) -> int | None:
        """Return an item's rank among the distinct paths of a list, if it has one."""
        leaf = self._search.scorer.trie.leaf.item(item)
        return next((n for n, (node, _) in enumerate(ranking.found.paths, 1) if node == leaf), None)

    def log_probabilities(self, items: Sequence[int], rankings: Sequence[Ranking]) -> list[float]:
        """Score an item for each of the latest `rankings`, whose prompts the engine still holds."""
        tasks = [self._log_probability(*pair) for pair in zip(items, rankings, strict=True)]
        return run_batched(self.engine, tasks, [each.query.prompted.tip for each in rankings])

    def _log_probability(self, item: int, ranking: Ranking) -> SearchTask[float]:
        scorer, rank = ranking.query.scorer, self.path_rank(item, ranking)
        if rank and not (self.serving.length_penalty or self.serving.prior_weight):
            return ranking.found.paths[rank - 1][1] + scorer.shares.of_items.item(item)
        return (yield from score_item(scorer, ranking.query.prompted, item))
