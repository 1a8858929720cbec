import random

import numpy as np
import pytest

from edge_rec.prompts.catalog import TokenLists
from edge_rec.prompts.trie import ROOT, Allowed, Trie


@pytest.mark.parametrize("seed", range(5))
def test_every_node_agrees_with_a_scan_of_the_paths(seed):
    rng = random.Random(seed)
    paths = [[rng.randrange(4) for _ in range(rng.randint(1, 5))] for _ in range(60)]
    excluded = rng.choices(range(60), k=10 * seed)
    trie = Trie(TokenLists.of(paths))
    allowed, open_nodes = Allowed(trie, excluded), [(ROOT, [])]
    while open_nodes:
        node, prefix = open_nodes.pop()
        under = [item for item, path in enumerate(paths) if path[: len(prefix)] == prefix]
        ending = [item for item in under if paths[item] == prefix and item not in excluded]
        beyond = [item for item in under if paths[item] != prefix]
        children, _ = trie.children(np.array([node]))
        assert trie.token[children].tolist() == sorted({paths[i][len(prefix)] for i in beyond})
        assert allowed.items_at(node) == ending
        counts = [count.item() for count in allowed.counts(np.array([node]))]
        assert counts == [len(ending), len(set(beyond) - set(excluded))]
        open_nodes += [(child, [*prefix, trie.token[child]]) for child in children]
