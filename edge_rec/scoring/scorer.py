"""Applies the repeat term of one history to a search. `scoring/repeats.py` defines the term."""

from collections.abc import Sequence
from dataclasses import dataclass

from edge_rec.prompts.catalog import Ints
from edge_rec.scoring.forks import log_sums
from edge_rec.scoring.repeats import NodeCounts, repeat_terms, seen_items
from edge_rec.runtime.engines.base import Scores
from edge_rec.scoring.shares import Shares


@dataclass(frozen=True)
class Reweighting:
    shares: Shares
    changes: Scores | None = None
    """This is added to each node's score, once that is weighted. Without it, no score changes."""
    model_weight: float = 1.0

    def of_children(self, children: Ints, counts: Ints, scores: Scores) -> Scores:
        """Reweight the scores of all `children` of some nodes, which have `counts` each."""
        if self.changes is None:
            return scores
        if not (changes := self.changes[children]).any() and self.model_weight == 1:
            return scores
        changed = self.model_weight * scores + changes
        return changed + (log_sums(scores, counts) - log_sums(changed, counts)).repeat(counts)


def reweighting_for(history: Sequence[int], counts: NodeCounts, shares: Shares) -> Reweighting:
    fit = counts.catalog.repeats
    assert fit
    seen = seen_items(counts.catalog, [history])
    terms, changes = repeat_terms(seen, fit.weights), (1 - fit.model_weight) * counts.log_shares
    if counts.is_flat:
        changes[counts.trie.leaf[seen.items]] += terms
        return Reweighting(shares, changes, fit.model_weight)
    nodes = counts.along_paths(seen)
    changes[nodes.nodes] += nodes.log_factors(terms)
    if shares.of_items[seen.items].any():
        leaves = counts.at_leaves(seen)
        shares = shares.reweighted(seen.items, terms, leaves.nodes, leaves.log_factors(terms))
    return Reweighting(shares, changes, fit.model_weight)
