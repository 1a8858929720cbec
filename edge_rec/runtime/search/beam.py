"""The top K under plain scoring, by beam search over the catalogue's trie.

A score only falls along a path, so a prefix's score bounds every item under it. A prefix under
the K-th result is of no more use, and once all that were passed over are under it, the result is
proven to be the top K of the whole catalogue.

With a length penalty a, a prefix of score s bounds its items by s / Lᵃ, for the longest path's L.
With the prior taken off, a score can rise along a path, and nothing is bounded.

For a target's rank alone, the search ends once the target's prefix has left the beam.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.engines.base import START, Capacity, Engine, Scores, chain
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.base import Query, SearchResult, TrieSearch
from edge_rec.runtime.search.paths import Prefixes, read_prompt
from edge_rec.runtime.search.prior import less_prior
from edge_rec.runtime.search.tasks import SearchTask, Step, run_batched
from edge_rec.scoring.scorer import Scorer

_FULL_STEP = 24
"""Forced tokens fill a step up to this size. Any more are too often of beams that then drop out."""


class BeamSearch(TrieSearch):
    def __init__(self, scorer: Scorer, serving: ServingOptions, blank: list[int]) -> None:
        """`blank` is the prompt without a history."""
        super().__init__(scorer, serving)
        if serving.prior_weight and not blank:
            raise UserError("--prior-weight needs a prompt that has tokens without a history.")
        self._blank = blank

    def capacity(self, prompt: int, answer: int) -> Capacity:
        serving, by_depth = self._serving, self.scorer.trie.prefixes_by_depth
        width, copies = max(serving.beams, serving.k), 2 if serving.prior_weight else 1
        widths = [min(width, count) for count in by_depth]
        if not serving.spare_tokens:
            return Capacity(copies * (prompt + sum(widths)), copies * max([1, *widths]))
        tokens = min(sum(widths) + serving.spare_tokens, sum(by_depth))
        return Capacity(prompt + tokens, tokens + width)

    def top_paths(self, engine: Engine, queries: Sequence[Query], k: int) -> list[SearchResult]:
        serving = self._serving if k == self._serving.k else replace(self._serving, k=k)
        tips = [query.prompted.tip for query in queries]
        branches = engine.capacity.branches // serving.batch
        if not (weight := serving.prior_weight):
            return run_batched(engine, [_Beam(q, serving, branches).run() for q in queries], tips)
        reads = [read_prompt(self.scorer.trie, self._blank, START) for _ in queries]
        blanks, tasks = run_batched(engine, reads, tips), []
        for query, tip, blank in zip(queries, tips, blanks, strict=True):
            # The prompts' scores have had the model's weight, and the later ones will have it.
            prior = weight * self.scorer.model_weight * blank.scores
            start = replace(query.prompted, scores=query.prompted.scores - prior)
            beam = _Beam(query._replace(prompted=start), serving, branches)
            tasks.append(less_prior(beam.run(), tip, blank.tip, weight))
        return run_batched(engine, tasks, tips)


class _Read(NamedTuple):
    """A prefix that has been through the model."""

    node: int
    run_end: int
    """The engine's nodes for it and for the last forced token that was read with it."""
    steps: Scores
    """Its children's log-probabilities."""


def _highest(scores: Scores, among: Ints, count: int) -> Ints:
    """Return the best `count` of those places and any that tie, in their order."""
    if len(among) <= count:
        return among
    costs = -scores[among]
    return among[~(costs > np.partition(costs, count - 1)[count - 1])]


class _Beam:
    """The state of one request's search. `branches` is its share of the engine's."""

    def __init__(self, query: Query, serving: ServingOptions, branches: int) -> None:
        self._scorer, self._trie, self._serving = query.scorer, query.scorer.trie, serving
        self._allowed, self._first = query.allowed, query.prompted.prefixes
        self._way = [] if query.target is None else self._trie.way_to(query.target)
        self._best = self._waiting = self._first[:0]
        """The results so far, and what exact search has yet to expand, best first."""
        self._spare_branches = branches - max(serving.beams, serving.k)
        self._read: dict[int, _Read] = {}
        self._floor = self._passed_over = -np.inf
        self._items = self._tokens = 0

    def run(self) -> SearchTask[SearchResult]:
        """Run beam search. If it is to be exact, best-first search takes up what the beam left."""
        serving, prefixes = self._serving, self._first
        while len(live := self._unfinished(prefixes)):
            # A beam narrower than k widens just enough to have k items left under it.
            width = serving.beams
            if width < serving.k:
                beyond = self._allowed.counts(live.nodes[: serving.k])[1]
                width = max(width, int(beyond.cumsum().searchsorted(serving.k - self._items)) + 1)
            self._set_aside(live[width:])
            if self._way and not self._holds_target(live[:width]):
                return SearchResult([], False, self._tokens)
            prefixes = yield from self._beam_step(live[:width])
        self._set_aside(live)
        left = serving.spare_tokens
        while width := min(len(self._waiting), serving.beams, left):
            chosen, self._waiting, left = self._waiting[:width], self._waiting[width:], left - width
            self._set_aside(self._unfinished((yield from self._children(chosen))))
        unexplored = self._waiting.scores.max(initial=self._passed_over)
        return SearchResult(self._best.as_paths(), bool(unexplored <= self._floor), self._tokens)

    def _holds_target(self, beam: Prefixes) -> bool:
        return bool(np.isin((beam + self._best + self._waiting).nodes, self._way).any())

    def _unfinished(self, prefixes: Prefixes) -> Prefixes:
        """Take whole paths into the results. Returns the rest that may get there, best first."""
        ending, beyond = self._allowed.counts(prefixes.nodes)
        if ending.any():
            self._items += int(ending.sum())
            ended = prefixes[ending > 0]
            if penalty := self._serving.length_penalty:
                lengths = self._trie.depths(ended.nodes)
                ended = replace(ended, scores=ended.scores / lengths**penalty)
            ended = self._best + ended
            places, floor = self._scorer.shares.best_paths(
                ended.nodes, ended.scores, self._serving.k
            )
            self._best = ended[places]
            if not self._serving.prior_weight:
                self._floor = floor * len(self._trie.prefixes_by_depth) ** penalty
        floor = self._floor if self._serving.shortcuts else -np.inf
        live = ((beyond > 0) & (prefixes.scores > floor)).nonzero()[0]
        most = max(self._serving.beams, self._serving.k) + 1  # The last bounds all after it.
        if not self._serving.spare_tokens:
            live = _highest(prefixes.scores, live, most)
        return prefixes[live[(-prefixes.scores[live]).argsort(kind="stable")]]

    def _set_aside(self, prefixes: Prefixes) -> None:
        """Keep them for exact search, as far as the engine has branches. They are best first."""
        if self._serving.spare_tokens:
            prefixes = (self._waiting + prefixes).best_first()
            prefixes = prefixes[prefixes.scores > self._floor]
            room = prefixes.count_within(max(self._spare_branches, 0))
            self._waiting, prefixes = prefixes[:room], prefixes[room:]
        if len(prefixes):
            self._passed_over = max(self._passed_over, prefixes.scores[0])

    def _beam_step(self, beam: Prefixes) -> SearchTask[Prefixes]:
        """The last step is taken in two, since its first results often rule out the other beams."""
        first = -(-self._serving.k // 4) * 4
        last = beam.nodes.min() >= self._trie.longest_prefixes
        if last and self._serving.shortcuts and len(beam) > first and not self._read:
            rest = beam[first:]
            self._unfinished((yield from self._children(beam[:first], rest.parents.tolist())))
            if not len(beam := rest[rest.scores > self._floor]):
                return beam
        return (yield from self._children(beam))

    def _children(self, prefixes: Prefixes, needed: Sequence[int] = ()) -> SearchTask[Prefixes]:
        children, counts = self._trie.children(prefixes.nodes)
        ahead = self._serving.shortcuts and not self._serving.spare_tokens and not needed
        longest = _FULL_STEP // len(prefixes) if ahead else 1
        if longest > 1 or self._read:
            added, steps = yield from self._read_in_runs(prefixes, longest)
        else:
            parents = prefixes.parents.tolist()
            needed = [*needed, *parents]
            first, steps = yield self._step(needed, prefixes.nodes, parents, counts, children)
            added = np.arange(first, first + len(prefixes))
        steps = self._scorer.of_children(children, counts, steps)
        return Prefixes(children, prefixes.scores.repeat(counts) + steps, added.repeat(counts))

    def _read_in_runs(self, prefixes: Prefixes, longest: int) -> SearchTask[tuple[Ints, Scores]]:
        """Return each prefix's node in the engine, and the log-probabilities of their children.

        A prefix is read with the forced tokens after it, which then wait in `_read` for their turn.
        """
        trie, read = self._trie, self._read
        nodes, parents, ends, needed = list[int](), list[int](), list[int](), list[int]()
        for node, parent in zip(prefixes.nodes.tolist(), prefixes.parents.tolist(), strict=True):
            needed.append(read[node].run_end if node in read else parent)
            if node not in read:
                run = trie.run_from(node, longest)
                nodes += run
                parents += chain(len(run), parent)
                ends += [len(nodes) - 1] * len(run)
        if nodes:
            children, counts = trie.children(np.array(nodes))
            first, scores = yield self._step(needed, np.array(nodes), parents, counts, children)
            for at, (start, end) in enumerate(pairwise([0, *counts.cumsum().tolist()])):
                read[nodes[at]] = _Read(first + at, first + ends[at], scores[start:end])
        added, _, steps = zip(*map(read.pop, prefixes.nodes.tolist()), strict=True)
        return np.array(added), np.concatenate(steps)

    def _step(
        self, needed: list[int], nodes: Ints, parents: list[int], counts: Ints, children: Ints
    ) -> Step:
        self._tokens += len(nodes)
        needed, token = [*{*needed, *self._waiting.parents.tolist()}], self._trie.token
        return Step(needed, token[nodes].tolist(), parents, counts, token[children])
