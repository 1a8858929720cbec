"""The two ways to score an item, behind one interface: plain scoring and catalogue scoring."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from edge_rec.prompts.catalog import Catalog, Ints
from edge_rec.scoring.forks import Forks
from edge_rec.scoring.repeats import NodeCounts
from edge_rec.prompts.trie import Trie
from edge_rec.runtime.engines.base import PREVIOUS, Engine, Scores
from edge_rec.runtime.search.best_first import read_forks
from edge_rec.scoring.scorer import Reweighting, reweighting_for
from edge_rec.scoring.shares import Shares, WholeAnswers
from edge_rec.runtime.search.tasks import (
    PromptState,
    SearchTask,
    path_steps,
    read_prompt,
    run_batched,
)


class PlainScoring:
    """A path's score is the sum of its tokens' log-probabilities over the whole vocabulary."""

    among: Ints | None = None
    """If set, it needs only the logits of these tokens. See `Engine`."""

    def __init__(self, catalog: Catalog, *, by_answer: bool = False) -> None:
        self._set_up(catalog, Trie(catalog.paths, catalog.withdrawn), None, by_answer)

    def _set_up(self, catalog: Catalog, trie: Trie, totals: Scores | None, by_answer: bool) -> None:
        self.trie = trie
        self.reweighting = Reweighting(
            WholeAnswers(trie) if by_answer else Shares(trie, catalog, totals)
        )
        self._counts = NodeCounts(trie, catalog) if catalog.repeats else None

    @property
    def shares(self) -> Shares:
        return self.reweighting.shares

    def after(self, history: Sequence[int]) -> Self:
        """Return the scoring for one history, with its repeat term if the model has one."""
        if not self._counts:
            return self
        made = copy.copy(self)
        made.reweighting = reweighting_for(history, self._counts, self.shares)
        return made

    def tokens_to(self, node: int) -> list[int]:
        """Return the tokens that lead from an inner node's parent to that node."""
        return [self.trie.token.item(node)]

    def of_children(self, children: Ints, logits: Scores) -> Scores:
        """Return the scores of all the children of one node."""
        counts = np.array([len(children)])
        return self.reweighting.of_children(
            children, counts, self._scored(children, counts, logits)
        )

    def _scored(self, children: Ints, counts: Ints, logits: Scores) -> Scores:
        return logits

    def _read_way(self, tip: int, way: list[int]) -> SearchTask[tuple[Ints, Ints, Scores]]:
        return path_steps(self.trie, tip, way)

    def of_path(self, prompted: PromptState, item: int) -> SearchTask[float]:
        way = self.trie.way_to(item)
        total = float(prompted.scores[way[0] - prompted.nodes[0]])
        if len(way) > 1:
            children, counts, steps = yield from self._read_way(prompted.tip, way[:-1])
            steps = self.reweighting.of_children(children, counts, steps)
            total += float(steps[np.isin(children, way)].sum())
        return total

    def read_prompt(self, tokens: list[int], known: int = 0) -> SearchTask[PromptState]:
        prompted = yield from read_prompt(self.trie, tokens, known)
        return replace(prompted, scores=self.of_children(prompted.nodes, prompted.scores))

    def of_item(self, prompted: PromptState, item: int) -> SearchTask[float]:
        """Return the log-probability of an item, which is its share of its path's."""
        return (yield from self.of_path(prompted, item)) + self.shares.of_items.item(item)

    def of_items(
        self, engine: Engine, prompt: list[int], items: Sequence[int], known: int = 0
    ) -> list[float]:
        """Score items after a prompt, whose first `known` tokens the engine holds already."""
        engine.rewind(known)
        [prompted] = run_batched(engine, [self.read_prompt(prompt, known)])
        scores, at_once = list[float](), max(1, engine.capacity.branches - 1)
        for start in range(0, len(items), at_once):
            tasks = [self.of_item(prompted, item) for item in items[start : start + at_once]]
            scores += run_batched(engine, tasks, [prompted.tip] if at_once > 1 else [])
        return scores


class CatalogueScoring(PlainScoring):
    """A path's score is the sum over its forks, as `scoring/forks.py` defines it."""

    def __init__(self, catalog: Catalog, *, by_answer: bool = False) -> None:
        self.forks = Forks(catalog)
        self.among = np.unique(self.forks.choices.tokens)
        catalog = replace(catalog, repeats=catalog.repeats_at_forks)
        self._set_up(catalog, self.forks.trie, self.forks.weights, by_answer)

    def tokens_to(self, node: int) -> list[int]:
        return self.forks.run(node)

    def _scored(self, children: Ints, counts: Ints, logits: Scores) -> Scores:
        return self.forks.log_probabilities(children, counts, logits)

    def _read_way(self, tip: int, way: list[int]) -> SearchTask[tuple[Ints, Ints, Scores]]:
        parents = [tip] + [PREVIOUS] * (len(way) - 1)
        _, children, counts, steps = yield from read_forks(
            self.forks, np.array(way), parents, [tip]
        )
        return children, counts, steps


def scoring_of(catalog: Catalog, name: str, *, by_answer: bool = False) -> PlainScoring:
    kind = CatalogueScoring if name == "catalogue" else PlainScoring
    return kind(catalog, by_answer=by_answer)
