"""The repeat term: what a user's own history adds to the score of each item in it.

For an item i of the history, term(i) = weights · features(i), and for any other item it is 0. The
features tell how often and how lately the user took the item, over the whole history and not only
the prompt. Where nobody repeats, the term is far below 0, and keeps seen items out of the list.

With one token an item, the item's logit becomes

    a · log p(i) + (1 − a) · log(i's share of the counts) + term(i).

The model's weight a is 1, unless its own probabilities are far too sure. That is so in a shop: the
model learns the next line of an order, and is asked for the next order.

In general, the same is done for each child of a node of the catalogue's trie. Its term is

    log factor(child) = the log of the mean of exp(term) over the items under it, by their counts,

and the children are then scaled back to the total that they had. Items that share a code or a title
get their terms in the same way. So the probabilities keep their sum, and a prefix still bounds
every item under it.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from edge_rec.prompts.catalog import Catalog, Ints
from edge_rec.prompts.trie import ROOT, Trie
from edge_rec.scoring.forks import Floats

LARGEST_TERM = 30.0
"""A term is held within this, so that its exponential suits float32."""
_AGE_SCALES = np.array([1.0, 4.0, 16.0])
_RELATIVE_DECAY = 3.0
_SQUARE_UNIT = 8.0


class SeenItems(NamedTuple):
    """These are the P distinct pairs of a history and an item in it."""

    rows: Ints
    """(P,): the number of each one's history."""
    items: Ints
    features: Floats
    """(P, REPEAT_FEATURES)"""


def seen_items(catalog: Catalog, histories: Sequence[Sequence[int]]) -> SeenItems:
    """Return the items of each history, with their features. docs/formats.md lists those."""
    lengths, size = np.array([*map(len, histories)]), len(catalog.ids)
    taken = np.fromiter(chain.from_iterable(histories), np.int64, total := int(lengths.sum()))
    of_taken = np.arange(len(histories)).repeat(lengths)
    ages = lengths.cumsum()[of_taken] - 1 - np.arange(total)
    # One sort of plain numbers groups each pair's occurrences, with the latest first.
    bits = int(lengths.max()).bit_length()
    keys = np.sort((of_taken * size + taken) << bits | ages)
    pairs, ages = keys >> bits, keys & (1 << bits) - 1
    bounds = np.append(np.diff(pairs, prepend=-1).nonzero()[0], total)
    starts, counts = bounds[:-1], np.diff(bounds)
    rows, age = of_taken[starts], ages[starts]
    items = pairs[starts] - rows * size
    rates = (-_RELATIVE_DECAY / lengths).astype(np.float32)[of_taken]
    decayed = np.add.reduceat(np.exp(rates * ages.astype(np.float32)), starts)
    often, length, relative_age = (
        np.log(counts, dtype=np.float32),
        np.log(lengths)[rows],
        age / lengths[rows],
    )
    habit = np.log(lengths / np.bincount(rows))[rows]
    features = [
        np.ones(len(rows)),
        often,
        np.log(1 + decayed),
        *np.exp(-np.minimum(age / _AGE_SCALES[:, None], LARGEST_TERM), dtype=np.float32),
        np.log(1 + age, dtype=np.float32),
        relative_age,
        length,
        habit,
        np.log(1 + catalog.popularity[items], dtype=np.float32),
        often * length,
        relative_age * habit,
        length**2 / _SQUARE_UNIT,
        habit**2,
    ]
    return SeenItems(rows, items, np.array(features).T)


class SeenNodes(NamedTuple):
    """These are the G distinct pairs of a history and a trie node that holds an item of it."""

    rows: Ints
    nodes: Ints
    unseen: Floats
    """(G,): the share of each node's counts that belongs to items outside the history."""
    groups: Ints
    members: Ints
    shares: Floats
    """Seen item `members[e]` has `shares[e]` of the counts of the pair `groups[e]`."""

    def among_children(self, parents: Ints, rows: Ints, forks: Ints) -> tuple[Ints, Ints]:
        """Return the indices of the pairs whose parent is among `forks`, and those forks' indices.

        `parents` is the trie's, and fork n is after the history `rows[n]`.
        """
        keys, wanted = rows * len(parents) + forks, self.rows * len(parents) + parents[self.nodes]
        order = keys.argsort()
        places = order[keys.searchsorted(wanted, sorter=order).clip(max=len(keys) - 1)]
        found = (keys[places] == wanted).nonzero()[0]
        return found, places[found]

    def log_factors(self, terms: Floats) -> Floats:
        seen = np.bincount(self.groups, self.shares * np.exp(terms[self.members]))
        return np.log(self.unseen + seen)


class NodeCounts:
    """This holds the counts of the items under each node of a trie, and of those that end there."""

    def __init__(self, trie: Trie, catalog: Catalog) -> None:
        self.trie, self.catalog, size = trie, catalog, len(trie.token)
        items, nodes = self._paths(np.arange(len(catalog.ids)))
        self.is_flat = len(nodes) == size - 1 == len(catalog.ids)
        """This tells whether each item has one token of its own, so that a node is an item."""
        self._below = np.bincount(nodes, catalog.weights[items], size).astype(np.float64)
        self._ending = np.bincount(trie.leaf, catalog.weights, size).astype(np.float64)

    @cached_property
    def log_shares(self) -> Floats:
        """Return the log of each node's counts, which among siblings is that of its share.

        An item that `update` added has the mean count, or a low model weight would hide it.
        """
        _, nodes = self._paths(self.catalog.added)
        extra = np.bincount(nodes, minlength=len(self._below)) * self.catalog.weights.mean()
        return np.log((self._below + extra).clip(min=0.5), dtype=np.float32)

    def weighted(self, nodes: Ints, scores: Floats, model_weight: float) -> Floats:
        """Return the nodes' scores mixed with their log counts, by the model's weight."""
        return model_weight * scores + (1 - model_weight) * self.log_shares[nodes]

    def _paths(self, items: Ints) -> tuple[Ints, Ints]:
        """Return every node on the items' paths, each with its item's place in `items`."""
        levels = [(np.arange(len(items)), self.trie.leaf[items])]
        while len(levels[-1][0]):
            places, parents = levels[-1][0], self.trie.parent[levels[-1][1]]
            levels.append((places[parents != ROOT], parents[parents != ROOT]))
        places, nodes = map(np.concatenate, zip(*levels, strict=True))
        return places, nodes

    def along_paths(self, seen: SeenItems) -> SeenNodes:
        return self._grouped(seen, *self._paths(seen.items), self._below)

    def at_leaves(self, seen: SeenItems) -> SeenNodes:
        """Return the nodes at which seen items end. Only the items that end there count."""
        members = np.arange(len(seen.items))
        return self._grouped(seen, members, self.trie.leaf[seen.items], self._ending)

    def _grouped(self, seen: SeenItems, members: Ints, nodes: Ints, totals: Floats) -> SeenNodes:
        keys, groups = np.unique(seen.rows[members] * len(totals) + nodes, return_inverse=True)
        rows, held = np.divmod(keys, len(totals))
        counts = self.catalog.weights[seen.items[members]]
        unseen = (totals[held] - np.bincount(groups, counts)) / totals[held]
        return SeenNodes(rows, held, unseen, groups, members, counts / totals[nodes])


def repeat_terms(seen: SeenItems, weights: Sequence[float]) -> Floats:
    return (seen.features @ np.array(weights)).clip(-LARGEST_TERM, LARGEST_TERM)
