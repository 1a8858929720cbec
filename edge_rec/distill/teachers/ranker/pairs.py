"""Items that were bought together more than once.

The ranker is held back from learning single cases by heart, so it also misses rare pairs that are
nearly certain, such as a part and its refill. Counts have just those.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

_BY_GAP = (1.0, 0.5)
"""The weights of the next item and of the one after it."""
_BACKWARDS = 0.7
_BY_CHANCE = 1.0
"""Subtracted from every count, since one occurrence says nothing."""
_UNSEEN_COUNT = 5.0
"""Added to an item's total, so that the shares of a rare one are small."""


def pair_shares(sequences: Sequence[Sequence[int]], size: int) -> sparse.csr_array:
    """Return, at [a, b], the share of what goes with `a` that is `b`. A row sums to under 1."""
    counts = sparse.csr_array((size, size), dtype=np.float32)
    for gap, weight in enumerate(_BY_GAP, 1):
        earlier = [item for items in sequences for item in items[:-gap]]
        later = [item for items in sequences for item in items[gap:]]
        weights = np.full(len(later), weight, np.float32)
        counts += sparse.csr_array((weights, (earlier, later)), (size, size))
    counts = (counts + _BACKWARDS * counts.T).tocsr()
    totals = counts.sum(1) + _UNSEEN_COUNT
    counts.data = np.maximum(counts.data - _BY_CHANCE, 0)
    counts.eliminate_zeros()
    return (sparse.diags_array(1 / totals) @ counts).tocsr().astype(np.float32)
