"""Beam search over the catalogue's trie. It knows an engine only as a tree of tokens."""

from dataclasses import dataclass

import numpy as np

from edge_rec.prompts.catalog import Ints
from edge_rec.prompts.trie import ROOT, Allowed, Trie
from edge_rec.runtime.engine import START, Capacity, Engine, Scores

_SCORED_AT_ONCE = 16
"""Keeps `path_score` from holding more logits than a beam does, which would raise peak memory."""


@dataclass(frozen=True)
class Prompted:
    """An engine that has read a prompt."""

    tip: int
    """The engine's node for the prompt's last token."""
    nodes: Ints
    """The trie's first level."""
    scores: Scores


def capacity_for(trie: Trie, prompt: int, beams: int, k: int) -> Capacity:
    """All that a search can need of an engine, after a prompt of at most `prompt` tokens."""
    widths = [min(max(beams, k), prefixes) for prefixes in trie.prefixes_by_depth]
    return Capacity(prompt + sum(widths), max(1, *widths))


def read_prompt(engine: Engine, trie: Trie, tokens: list[int], known: int = 0) -> Prompted:
    """Read a prompt, of which the first `known` tokens are the engine's first nodes already."""
    engine.keep([known - 1] if known else [])
    nodes, _ = trie.children(np.array([ROOT]))
    scores = engine.follow(tokens[known:], known - 1 if known else START, trie.token[nodes])
    return Prompted(engine.next_node - 1, nodes, scores)


def beam_search(
    engine: Engine, trie: Trie, prompted: Prompted, allowed: Allowed, beams: int, k: int
) -> list[tuple[int, float]]:
    """Up to `k` finished paths, as trie nodes with their summed log-probabilities, best first."""
    nodes, scores = prompted.nodes, prompted.scores
    parents = np.full(len(nodes), prompted.tip)
    best_nodes, best_scores, found = nodes[:0], scores[:0], 0
    while True:
        ending, beyond = allowed.counts(nodes)
        if (finished := ending > 0).any():
            found += int(ending.sum())
            best_nodes = np.concatenate([best_nodes, nodes[finished]])
            best_scores = np.concatenate([best_scores, scores[finished]])
            top = (-best_scores).argsort(kind="stable")[:k]
            best_nodes, best_scores = best_nodes[top], best_scores[top]

        # A score only falls along a path, so a prefix under the k-th result is of no more use.
        floor = best_scores[-1] if len(best_scores) == k else -np.inf
        live = ((beyond > 0) & (scores > floor)).nonzero()[0]
        if not len(live):
            return list(zip(best_nodes.tolist(), best_scores.tolist(), strict=True))
        live = live[(-scores[live]).argsort(kind="stable")]
        # A beam narrower than k widens just enough to have k items left under it.
        enough = int(beyond[live[:k]].cumsum().searchsorted(k - found)) + 1
        live = live[: max(beams, enough)]

        after = parents[live].tolist()
        engine.keep(after)
        added = engine.next_node + np.arange(len(live))
        children, counts = trie.children(nodes[live])
        steps = engine.extend(trie.token[nodes[live]].tolist(), after, counts, trie.token[children])
        nodes, scores, parents = children, scores[live].repeat(counts) + steps, added.repeat(counts)


def path_score(engine: Engine, trie: Trie, prompted: Prompted, path: list[int]) -> float:
    """The summed log-probability of one item's path after the prompt."""
    engine.keep([prompted.tip])
    total = float(prompted.scores[trie.token[prompted.nodes].searchsorted(path[0])])
    tip = prompted.tip
    for start in range(1, len(path), _SCORED_AT_ONCE):
        wanted = np.array(path[start : start + _SCORED_AT_ONCE])
        tokens = path[start - 1 : start - 1 + len(wanted)]
        parents = engine.chain(len(tokens), tip)
        total += engine.extend(tokens, parents, np.ones_like(wanted), wanted).sum()
        tip = engine.next_node - 1
    return float(total)
