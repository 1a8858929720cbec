"""An engine and a catalogue, ready to turn histories into top-K lists."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.prompts.prompter import Prompt, Prompter
from edge_rec.prompts.trie import Allowed, Trie
from edge_rec.runtime.engines import open_engine
from edge_rec.runtime.engines.base import START, CacheFull, Capacity, Scores
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.beam import Search, SearchResult, capacity_for
from edge_rec.runtime.search.best_first import ForkSearch, fork_capacity
from edge_rec.runtime.search.one_token import read_prompts, top_items
from edge_rec.runtime.search.prior import less_prior
from edge_rec.runtime.search.paths import CatalogueScoring, PlainScoring, scoring_of
from edge_rec.runtime.search.tasks import (
    PromptState,
    SearchTask,
    read_prompt,
    run_batched,
)

_FIRST_TOKENS, _USUAL_SEARCH_TOKENS = 512, 128
"""The cache starts small. One for the longest possible request can be as large as the model."""


@dataclass(frozen=True)
class Recommendation:
    id: str
    title: str
    score: float
    """This is the item's log-probability, after any length penalty and prior weight."""


class Request(NamedTuple):
    """A request is in catalogue numbers. Its history must not be empty."""

    history: Sequence[int]
    excluded: Sequence[int] = ()
    prompt: Prompt | None = None
    """This is read in place of the history's prompt."""


@dataclass(frozen=True)
class Ranking:
    items: list[Recommendation]
    found: SearchResult
    """Its paths are distinct. Several items can share one."""
    prompt: Prompt
    prompted: PromptState
    prompt_seconds: float
    scoring: PlainScoring
    """This has the repeat term of the request's history."""


class Searcher:
    """Its engine has room for `serving.batch` lists of up to `serving.k` items.

    With `remember`, a history that extends the one before is not read again. Its scores then
    depend on that one by their rounding, which is why evaluation does without. Requests may bring
    prompts of their own, of up to `own_tokens`.
    """

    def __init__(
        self,
        file: GgufFile,
        prompter: Prompter,
        serving: ServingOptions,
        *,
        remember: bool = False,
        own_tokens: int = 0,
    ) -> None:
        self.prompter, self.serving, self._remember = prompter, serving, remember
        if serving.prior_weight and not prompter.blank:
            raise UserError("--prior-weight needs a prompt that has tokens without a history.")
        self._scoring = scoring = scoring_of(
            prompter.catalog, serving.scoring, by_answer=serving.by_answer
        )
        self._trie = scoring.trie
        self._forks = scoring.forks if isinstance(scoring, CatalogueScoring) else None
        longest = max(prompter.longest_prompt, own_tokens)
        if self._forks:
            each = fork_capacity(self._forks, longest + prompter.longest_path, serving)
        else:
            self._floors = _floors(self._trie, prompter)
            each = capacity_for(self._trie, longest, serving)
        copies = serving.batch * (2 if serving.prior_weight else 1)
        capacity = Capacity(each.tokens * copies, each.branches * copies, _FIRST_TOKENS * copies)
        self.engine = open_engine(file, capacity, serving, scoring.among)
        plain = not (self._forks or serving.prior_weight or scoring.shares.of_items.any())
        self._one_token = prompter.longest_path == 1 and serving.shortcuts and plain
        self._opening = prompter.pieces.opening if serving.shortcuts and not own_tokens else []
        self._latest: list[int] = []
        """If it is to be remembered, this is the prompt that the engine's first nodes hold."""
        self._make_room(len(self._opening))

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

    def rank(self, history: Sequence[str], *, exclude_seen: bool = False) -> Ranking:
        """Return the top K for a history of item ids, oldest first."""
        seen = self.prompter.catalog.numbers(history)
        return self.search([Request(seen, seen if exclude_seen else ())], self.serving.k)[0]

    def search(self, requests: Sequence[Request], k: int) -> list[Ranking]:
        """Return each request's top k. If the cache overflows, it grows and they start again."""
        engine, prompts = (
            self.engine,
            [r.prompt or self.prompter.prompt(r.history) for r in requests],
        )
        each = max(_USUAL_SEARCH_TOKENS, self.prompter.longest_path)
        tokens = sum(len(prompt.tokens) + each for prompt in prompts)
        while True:
            self._make_room(tokens)
            try:
                return self._rank(requests, prompts, k)
            except CacheFull:
                if engine.cells >= engine.capacity.tokens:
                    raise
                tokens = engine.cells * 3 // 2

    def _rank(self, requests: Sequence[Request], prompts: list[Prompt], k: int) -> list[Ranking]:
        began, trie, catalog = time.perf_counter(), self._trie, self.prompter.catalog
        scorings = [self._scoring.after(request.history) for request in requests]
        read = self._read([prompt.tokens for prompt in prompts], scorings)
        seconds = time.perf_counter() - began

        masks = [Allowed(trie, request.excluded) for request in requests]
        if self._one_token:
            given = zip(read, masks, requests, strict=True)
            results = [top_items(trie, state, mask, k, len(r.excluded)) for state, mask, r in given]
        else:
            results = self._search(read, scorings, masks, k)
        rankings = []
        for n, (found, scoring) in enumerate(zip(results, scorings, strict=True)):
            scored = scoring.shares.best_items(found.paths, masks[n], k)
            items = [Recommendation(catalog.ids[i], catalog.titles[i], s) for i, s in scored]
            found = replace(found, paths=found.paths[:k])
            rankings.append(Ranking(items, found, prompts[n], read[n], seconds, scoring))
        return rankings

    def _search(
        self, read: list[PromptState], scorings: list[PlainScoring], masks: list[Allowed], k: int
    ) -> list[SearchResult]:
        serving = self.serving if k == self.serving.k else replace(self.serving, k=k)
        trie, branches = self._trie, self.engine.capacity.branches // serving.batch
        tips, starts = [prompted.tip for prompted in read], read
        users = [(s.reweighting, allowed) for s, allowed in zip(scorings, masks, strict=True)]
        if forks := self._forks:
            searches = (ForkSearch(forks, *user, serving, branches) for user in users)
            return run_batched(self.engine, [*map(ForkSearch.run, searches, read)], tips)
        if weight := serving.prior_weight:
            [blank] = run_batched(self.engine, [read_prompt(trie, self.prompter.blank)], tips)
            # The prompts' scores have had the model's weight, and the later ones will have it.
            prior = weight * scorings[0].reweighting.model_weight * blank.scores
            starts = [replace(state, scores=state.scores - prior) for state in read]
        tasks = [
            Search(trie, start, allowed, serving, branches, reweighting, self._floors).run()
            for start, (reweighting, allowed) in zip(starts, users, strict=True)
        ]
        if weight:
            tasks = [less_prior(*pair, blank.tip, weight) for pair in zip(tasks, tips, strict=True)]
        return run_batched(self.engine, tasks, tips)

    def _read(self, prompts: list[list[int]], scorings: list[PlainScoring]) -> list[PromptState]:
        known = self._known(prompts[0])
        self._latest = []  # In case the engine is interrupted.
        self.engine.rewind(known)
        if self._one_token:
            states = zip(
                read_prompts(self.engine, self._trie, prompts, known), scorings, strict=True
            )
            read = [replace(at, scores=s.of_children(at.nodes, at.scores)) for at, s in states]
        else:
            given = zip(prompts, scorings, strict=True)
            read = run_batched(self.engine, [s.read_prompt(p, known) for p, s in given])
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

    def places_of(
        self, items: Sequence[str], rankings: Sequence[Ranking]
    ) -> list[tuple[int | None, float]]:
        """Return each item's rank among the paths found, if it has one, and its log p.

        `rankings` must be the latest ones, whose prompts the engine still holds.
        """
        numbers = self.prompter.catalog.numbers(items)
        tasks = [self._place_of(*pair) for pair in zip(numbers, rankings, strict=True)]
        return run_batched(self.engine, tasks, [ranking.prompted.tip for ranking in rankings])

    def _place_of(self, item: int, ranking: Ranking) -> SearchTask[tuple[int | None, float]]:
        leaf = int(self._trie.leaf[item])
        found = enumerate(ranking.found.paths, 1)
        rank, score = next(((n, score) for n, (node, score) in found if node == leaf), (None, 0.0))
        if self._one_token:
            score = float(ranking.prompted.scores[leaf - 1])
        elif rank is None or self.serving.length_penalty or self.serving.prior_weight:
            score = yield from ranking.scoring.of_path(ranking.prompted, item)
        return rank, score + ranking.scoring.shares.of_items.item(item)


def _floors(trie: Trie, prompter: Prompter) -> Scores | None:
    """Return each node's least log-probability. A code that `update` gave has one."""
    catalog = prompter.catalog
    if not catalog.floors.any():
        return None
    nodes, floors = trie.leaf[catalog.added], np.full(len(trie.token), -np.inf)
    for _ in prompter.pieces.terminator:
        nodes = trie.parent[nodes]
    floors[nodes[catalog.floors > 0]] = np.log(catalog.floors[catalog.floors > 0] / 1000)
    return floors
