"""The top K under catalogue scoring, by best-first search over the catalogue's forks.

The model reads the tokens between two forks in one run, and nothing after an item's last fork. The
search ends when no fork that is left can beat the K-th result. Beam search expands at most `beams`
forks of each depth, and exact search adds up to `exact_tokens` more.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from edge_rec.prompts.catalog import Ints
from edge_rec.scoring.forks import Forks
from edge_rec.prompts.trie import Allowed
from edge_rec.runtime.engines.base import Capacity, Scores, chain
from edge_rec.runtime.engines.llama_engine import MOST_BRANCHES
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.beam import Prefixes, SearchResult
from edge_rec.scoring.scorer import Reweighting
from edge_rec.runtime.search.tasks import PromptState, SearchTask, Step

_STEP_TOKENS = 16
"""A step takes forks until it has this many tokens. Any more would often be read in vain."""


def fork_capacity(forks: Forks, sequence: int, serving: ServingOptions) -> Capacity:
    """Return what one search can need of an engine. `sequence` is the longest, with its answer."""
    width, nodes = max(serving.beams, serving.k), forks.run_lengths.nonzero()[0]
    lengths, depths = forks.run_lengths[nodes], forks.trie.depths(nodes)
    in_beam = sum(np.sort(lengths[depths == depth])[-width:].sum() for depth in np.unique(depths))
    tokens = min(in_beam + (serving.exact_tokens or 0), lengths.sum())
    branches = width + 2 * _STEP_TOKENS + 1
    if serving.exact_tokens:
        branches = max(branches, MOST_BRANCHES // serving.batch)
    return Capacity(sequence + int(tokens), min(branches, 2 * len(nodes) + 2))


def read_forks(
    forks: Forks, nodes: Ints, parents: Sequence[int], needed: list[int]
) -> SearchTask[tuple[Ints, Ints, Ints, Scores]]:
    """Read each fork's run after its parent, which is a node of the engine or PREVIOUS.

    Returns the engine's node at each fork, and the forks' children, their counts and their scores.
    """
    runs = [forks.run(node) for node in nodes.tolist()]
    children, counts = forks.trie.children(nodes)
    ends = forks.run_lengths[nodes].cumsum() - 1
    asked = np.zeros(ends[-1] + 1, np.int64)
    asked[ends] = counts
    tokens = [token for run in runs for token in run]
    chains = [node for run, at in zip(runs, parents, strict=True) for node in chain(len(run), at)]
    first, logits = yield Step(needed, tokens, chains, asked, forks.trie.token[children])
    return first + ends, children, counts, forks.log_probabilities(children, counts, logits)


class ForkSearch:
    """This is the search for one request. `branches` is its share of the engine's."""

    def __init__(
        self,
        forks: Forks,
        reweighting: Reweighting,
        allowed: Allowed,
        serving: ServingOptions,
        branches: int,
    ) -> None:
        self._forks, self._reweighting, self._allowed, self._k = (
            forks,
            reweighting,
            allowed,
            serving.k,
        )
        self._width, self._spare_tokens = max(serving.beams, serving.k), serving.exact_tokens or 0
        self._branches = branches
        self._expanded = Counter[int]()
        """This counts the forks that were read at each depth."""
        self._passed_over = -np.inf

    def run(self, prompted: PromptState) -> SearchTask[SearchResult]:
        found = Prefixes(
            prompted.nodes, prompted.scores, np.full(len(prompted.nodes), prompted.tip)
        )
        best, waiting, tokens = found[:0], found[:0], 0
        while True:
            ending, beyond = self._allowed.counts(found.nodes)
            best += found[ending > 0]
            places, floor = self._reweighting.shares.best_paths(best.nodes, best.scores, self._k)
            best, waiting = best[places], waiting + found[beyond > 0]
            chosen, waiting = self._next_step(waiting[waiting.scores > floor].best_first())
            if not len(chosen):
                paths = list(zip(best.nodes.tolist(), best.scores.tolist(), strict=True))
                return SearchResult(paths, bool(self._passed_over <= floor), tokens)
            needed = np.union1d(chosen.parents, waiting.parents).tolist()
            tips, children, counts, steps = yield from read_forks(
                self._forks, chosen.nodes, chosen.parents.tolist(), needed
            )
            steps = self._reweighting.of_children(children, counts, steps)
            found = Prefixes(children, chosen.scores.repeat(counts) + steps, tips.repeat(counts))
            tokens += int(self._forks.run_lengths[chosen.nodes].sum())

    def _next_step(self, waiting: Prefixes) -> tuple[Prefixes, Prefixes]:
        """Split forks, best first, into those to read now and those that the engine can hold."""
        chosen, tokens, looked_at = list[int](), 0, 0
        while looked_at < len(waiting) and tokens < _STEP_TOKENS:
            if length := self._admit(waiting.nodes[looked_at : looked_at + 1]):
                chosen.append(looked_at)
                tokens += length
            else:
                self._passed_over = max(self._passed_over, waiting.scores[looked_at])
            looked_at += 1
        now, later = waiting[np.array(chosen, np.int64)], waiting[looked_at:]
        held = np.isin(later.parents, now.parents)
        spare = self._branches - 1 - len(now) - len(np.unique(now.parents))
        others = (~held).nonzero()[0]
        held[others[: later[others].count_within(max(spare, 0))]] = True
        self._passed_over = later.scores[~held].max(initial=self._passed_over)
        return now, later[held]

    def _admit(self, node: Ints) -> int:
        """Charge a fork to the beam or to exact search, and return its tokens, or else 0."""
        depth, length = self._forks.trie.depths(node).item(), self._forks.run_lengths[node].item()
        if self._expanded[depth] < self._width:
            self._expanded[depth] += 1
        elif length <= self._spare_tokens:
            self._spare_tokens -= length
        else:
            return 0
        return length
