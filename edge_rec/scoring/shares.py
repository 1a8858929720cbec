"""Items that share a title or a code share its probability, by their counts in training."""

import copy
from typing import Self

import numpy as np

from edge_rec.prompts.catalog import Catalog, Ints
from edge_rec.prompts.trie import Allowed, Trie
from edge_rec.scoring.forks import Floats


class Shares:
    def __init__(self, trie: Trie, catalog: Catalog, totals: Floats | None = None) -> None:
        """`totals` are the counts that each node's score stands for. By default they end there."""
        of_paths = np.bincount(trie.leaf, catalog.weights) if totals is None else totals
        self.of_items = np.log(catalog.weights / of_paths[trie.leaf])
        """This is the log of each item's share of its path."""
        self._leaf, self._least = trie.leaf, np.zeros(len(trie.token), np.float32)
        self._bound(np.arange(len(trie.leaf)))

    def _bound(self, items: Ints) -> None:
        shares = self.of_items[items]
        np.minimum.at(self._least, self._leaf[items], shares - 1e-6 * (shares < 0))

    def reweighted(self, items: Ints, terms: Floats, leaves: Ints, log_factors: Floats) -> Self:
        """Return the shares with `terms` added for `items`, and each leaf's factor divided out."""
        made, of_nodes = copy.copy(self), np.zeros(len(self._least))
        of_nodes[leaves] = log_factors
        made.of_items, made._least = self.of_items - of_nodes[self._leaf], self._least.copy()
        made.of_items[items] += terms
        made._bound((made.of_items != self.of_items).nonzero()[0])
        return made

    def assured(self, nodes: Ints, scores: Floats) -> Floats:
        """Return a score that every item of each path reaches."""
        return scores + self._least[nodes]

    def best_paths(self, nodes: Ints, scores: Floats, k: int) -> tuple[Ints, float]:
        """Return the places of the paths that may hold the top k, best first, and their floor.

        At least k paths, and at least k items, score as much as the floor.
        """
        assured = self.assured(nodes, scores)
        floor = np.partition(assured, -k)[-k] if len(nodes) >= k else -np.inf
        places = (scores >= floor).nonzero()[0]
        return places[(-scores[places]).argsort(kind="stable")], floor

    def best_items(
        self, paths: list[tuple[int, float]], allowed: Allowed, k: int
    ) -> list[tuple[int, float]]:
        scored = [
            (item, score + self.of_items.item(item))
            for node, score in paths
            for item in allowed.items_at(node)
        ]
        return sorted(scored, key=lambda pair: -pair[1])[:k]


class WholeAnswers(Shares):
    """Nothing is shared out: a path's first item stands for all of them, with the path's score."""

    def __init__(self, trie: Trie) -> None:
        self.of_items = np.zeros(len(trie.leaf))
        self._least = np.zeros(len(trie.token), np.float32)

    def best_items(
        self, paths: list[tuple[int, float]], allowed: Allowed, k: int
    ) -> list[tuple[int, float]]:
        return [(allowed.items_at(node)[0], score) for node, score in paths[:k]]
