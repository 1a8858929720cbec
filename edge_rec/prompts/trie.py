"""The catalogue's token paths as a trie in flat arrays."""

from collections.abc import Sequence

import numpy as np

from edge_rec.prompts.catalog import Ints, TokenLists

ROOT = 0


class Trie:
    """Nodes are numbered level by level, so that each node's children are a range of numbers."""

    def __init__(self, paths: TokenLists) -> None:
        span = int(paths.tokens.max()) + 1
        self.leaf = np.zeros(len(paths), np.int64)
        """The node at which each item's path ends."""
        parents, tokens, counts = [np.array([-1])], [np.array([-1])], [np.array([len(paths)])]
        walking, size = np.arange(len(paths)), 1
        for depth in range(int(paths.lengths.max())):
            walking = walking[paths.lengths[walking] > depth]
            steps = self.leaf[walking] * span + paths.tokens[paths.starts[walking] + depth]
            edges, taken, count = np.unique(steps, return_inverse=True, return_counts=True)
            self.leaf[walking] = size + taken
            size += len(edges)
            parents.append(edges // span)
            tokens.append(edges % span)
            counts.append(count)
        self.parent = np.concatenate(parents)
        self.token = np.concatenate(tokens)
        self.below = np.concatenate(counts)
        """How many items' paths pass through or end at each node."""
        self.ending = np.bincount(self.leaf, minlength=size)
        """How many end there. Items with the same code or title share a node."""
        self._first_child = np.searchsorted(self.parent, np.arange(size + 1))
        self._by_leaf = np.argsort(self.leaf, kind="stable")
        self._first_item = np.cumsum(self.ending) - self.ending
        inner = np.diff(self._first_child) > 0
        levels = np.split(inner, np.cumsum([len(level) for level in tokens])[:-1])
        self.prefixes_by_depth = [int(level.sum()) for level in levels[1:]]
        """How many unfinished prefixes there are of each length, from 1."""

    def children(self, nodes: Ints) -> tuple[Ints, Ints]:
        """All children of `nodes` in one array, and how many each node has."""
        first = self._first_child[nodes]
        counts = self._first_child[nodes + 1] - first
        ends = counts.cumsum()
        return np.arange(ends[-1]) + (first - ends + counts).repeat(counts), counts

    def items_at(self, node: int) -> list[int]:
        """The items whose path ends at `node`, in catalogue order."""
        first = self._first_item[node]
        return self._by_leaf[first : first + self.ending[node]].tolist()


class Allowed:
    """A trie's item counts, less the items that one request excludes."""

    def __init__(self, trie: Trie, excluded: Sequence[int] = ()) -> None:
        self._trie = trie
        self._excluded = set(excluded)
        nodes = trie.leaf[list(self._excluded)]
        self._leaves = np.sort(nodes)
        passed = [nodes]
        while len(nodes := trie.parent[nodes[nodes != ROOT]]):
            passed.append(nodes)
        self._passed = np.sort(np.concatenate(passed))

    def counts(self, nodes: Ints) -> tuple[Ints, Ints]:
        """For each node, the allowed items that end at it, and those that lie beyond it."""
        ending, below = self._trie.ending[nodes], self._trie.below[nodes]
        if self._excluded:
            ending -= _occurrences(nodes, self._leaves)
            below -= _occurrences(nodes, self._passed)
        return ending, below - ending

    def items_at(self, node: int) -> list[int]:
        return [item for item in self._trie.items_at(node) if item not in self._excluded]


def _occurrences(values: Ints, within: Ints) -> Ints:
    return within.searchsorted(values, "right") - within.searchsorted(values, "left")
