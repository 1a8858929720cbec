"""A catalogue of one token an item needs no search: one pass scores all of it."""

from collections.abc import Sequence

import numpy as np

from edge_rec.prompts.catalog import Ints
from edge_rec.runtime.engines.base import Capacity, Engine, Scores, chain
from edge_rec.runtime.search.base import Query, SearchResult, TrieSearch
from edge_rec.runtime.search.paths import PromptState

_GROUPS_A_RESULT = 8


class OneTokenSearch(TrieSearch):
    def capacity(self, prompt: int, answer: int) -> Capacity:
        return Capacity(prompt, 1)

    def read(self, engine: Engine, prompts: Sequence[list[int]], known: int) -> list[PromptState]:
        trie, unread = self.scorer.trie, [prompt[known:] for prompt in prompts]
        ends = np.cumsum([len(tokens) for tokens in unread]) - 1
        first, nodes = engine.next_node, np.arange(1, len(trie.token))
        scores = engine.all_scores(
            [token for tokens in unread for token in tokens],
            [parent for tokens in unread for parent in chain(len(tokens), known - 1)],
            ends,
            trie.token[1:],
        )
        rows = zip(ends.tolist(), scores, strict=True)
        return [PromptState(first + end, nodes, row) for end, row in rows]

    def top_paths(self, engine: Engine, queries: Sequence[Query], k: int) -> list[SearchResult]:
        return [self._top(query, k) for query in queries]

    def _top(self, query: Query, k: int) -> SearchResult:
        """Ties keep the trie's order, as in the beam."""
        trie, state, excluded = self.scorer.trie, query.prompted, len(query.allowed.excluded)
        scores = state.scores
        if len(trie.withdrawn):
            scores = np.where(trie.ending[1:] > 0, scores, -np.inf)
        places = _at_least_the_best(scores, k + excluded)
        if excluded or len(trie.withdrawn):
            places = places[query.allowed.counts(state.nodes[places])[0] > 0]
        places = places[(-scores[places]).argsort(kind="stable")[:k]]
        paths = zip(state.nodes[places].tolist(), scores[places].tolist(), strict=True)
        return SearchResult(list(paths), proven=True, tokens=0)


def _at_least_the_best(scores: Scores, count: int) -> Ints:
    """Return places that include the best `count`, found from group maxima without sorting."""
    if (size := len(scores) // (_GROUPS_A_RESULT * count)) < 2:
        return np.arange(len(scores))
    peaks = np.maximum.reduceat(scores, np.arange(0, len(scores), size))
    return (scores >= np.sort(peaks)[-count]).nonzero()[0]
