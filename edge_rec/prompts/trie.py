"""The catalogue's token paths as a trie in flat arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edge_rec.prompts.catalog import Ints, TokenLists

ROOT = 0


class Trie:
    """Nodes are numbered level by level, so that each node's children are a range of numbers."""

    def __init__(self, paths: TokenLists, withdrawn: Ints | None = None) -> None:
        """A `withdrawn` item has its nodes, but is counted at none of them."""
        listed = np.ones(len(paths), bool)
        listed[[] if withdrawn is None else withdrawn] = False
        span = int(paths.tokens.max()) + 1
        self.leaf = np.zeros(len(paths), np.int64)
        """The node at which each item's path ends."""
        root = np.array([[-1], [-1], [listed.sum()]], np.int32)
        levels, walking, size = [root], np.arange(len(paths)), 1
        for depth in range(int(paths.lengths.max())):
            walking = walking[paths.lengths[walking] > depth]
            steps = self.leaf[walking] * span + paths.tokens[paths.starts[walking] + depth]
            edges, taken = np.unique(steps, return_inverse=True)
            count = np.bincount(taken[listed[walking]], minlength=len(edges))
            self.leaf[walking] = size + taken
            size += len(edges)
            levels.append(np.array([edges // span, edges % span, count], np.int32))
        self.parent, self.token, self.below = np.concatenate(levels, axis=1)
        """`below` is how many items' paths pass through or end at each node."""
        self.ending = np.bincount(self.leaf[listed], minlength=size).astype(np.int32)
        """How many paths end at each node. Items with the same code or title share a node."""
        children = np.bincount(self.parent[1:], minlength=size).astype(np.int32)
        self._first_child = np.concatenate([[1], children]).cumsum(dtype=np.int32)
        self._by_leaf = listed.nonzero()[0][np.argsort(self.leaf[listed], kind="stable")]
        self.withdrawn = (~listed).nonzero()[0]
        self._first_item = np.cumsum(self.ending, dtype=np.int32) - self.ending
        self._forced = children == 1
        self._forced[self._forced] = children[self._first_child[:-1][self._forced]] > 0
        self.longest_prefixes = size - sum(level.shape[1] for level in levels[-2:])
        """From this node on, a prefix has one token to go."""
        self._level_ends = np.cumsum([level.shape[1] for level in levels])
        by_depth = np.split(children > 0, self._level_ends[:-1])
        self.prefixes_by_depth = [int(level.sum()) for level in by_depth[1:]]
        """How many unfinished prefixes there are of each length, from 1."""

    def depths(self, nodes: Ints) -> Ints:
        return self._level_ends.searchsorted(nodes, "right")

    def nodes_along(self, paths: TokenLists) -> Ints:
        """Return the node that each token of the trie's own `paths` leads to."""
        found, places, nodes = np.empty(len(paths.tokens), np.int64), paths.starts[1:], self.leaf
        while len(nodes):
            found[places - 1] = nodes
            inner = self.parent[nodes] != ROOT
            places, nodes = places[inner] - 1, self.parent[nodes[inner]]
        return found

    def forks_along(self, paths: TokenLists) -> NDArray[np.bool_]:
        """Tell for each token of `paths` whether it is a choice, as a path's first always is."""
        before = self.parent[self.nodes_along(paths)]
        ways = np.diff(self._first_child) + (self.ending > 0)
        return (ways[before] > 1) | (before == ROOT)

    def way_to(self, item: int) -> list[int]:
        """Return the nodes of an item's path, from the first level to its leaf."""
        way = [self.leaf.item(item)]
        while (parent := self.parent.item(way[-1])) != ROOT:
            way.append(parent)
        return way[::-1]

    def run_from(self, node: int, longest: int) -> list[int]:
        """Return a node, and the unfinished prefixes that are forced to follow it."""
        run = [node]
        while len(run) < longest and self._forced[run[-1]]:
            run.append(self._first_child.item(run[-1]))
        return run

    def children(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Return all children of `nodes` in one array, and how many each node has."""
        first = self._first_child[nodes]
        counts = self._first_child[nodes + 1] - first
        ends = counts.cumsum()
        return np.arange(ends[-1]) + (first - ends + counts).repeat(counts), counts

    def items_at(self, node: int) -> list[int]:
        """Return the items whose path ends at `node`, in catalogue order."""
        first = self._first_item.item(node)
        return self._by_leaf[first : first + self.ending.item(node)].tolist()


class Allowed:
    """A trie's item counts, less the items that one request excludes."""

    def __init__(self, trie: Trie, excluded: Sequence[int] = ()) -> None:
        self._trie = trie
        self.excluded = set(excluded)
        if self.excluded and len(trie.withdrawn):
            self.excluded.difference_update(trie.withdrawn.tolist())
        if not self.excluded:
            return
        nodes = trie.leaf[list(self.excluded)]
        self._leaves = np.sort(nodes)
        passed = [nodes]
        while len(nodes := trie.parent[nodes[nodes != ROOT]]):
            passed.append(nodes)
        self._passed = np.sort(np.concatenate(passed))

    def counts(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Return for each node the allowed items that end at it, and those that lie beyond it."""
        ending, below = self._trie.ending[nodes], self._trie.below[nodes]
        if self.excluded:
            ending -= _occurrences(nodes, self._leaves)
            below -= _occurrences(nodes, self._passed)
        return ending, below - ending

    def items_at(self, node: int) -> list[int]:
        return [item for item in self._trie.items_at(node) if item not in self.excluded]


def _occurrences(values: Ints, within: Ints) -> Ints:
    return within.searchsorted(values, "right") - within.searchsorted(values, "left")
