"""The repeat term in training: `scoring/repeats.py` in torch, so that its weights can learn."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from edge_rec.distill.answers import Answers
from edge_rec.distill.examples import Example
from edge_rec.prompts.catalog import Ints, RepeatFit
from edge_rec.scoring.repeats import LARGEST_TERM, NodeCounts, SeenItems, SeenNodes, seen_items

_RATE = 4.0
"""The weights learn at this multiple of the recipe's rate."""


def terms_of(seen: SeenItems, weights: Tensor) -> Tensor:
    return (torch.from_numpy(seen.features).to(weights) @ weights).clamp(
        -LARGEST_TERM, LARGEST_TERM
    )


def log_factors(nodes: SeenNodes, terms: Tensor) -> Tensor:
    unseen, shares = (torch.from_numpy(part).to(terms) for part in (nodes.unseen, nodes.shares))
    groups = torch.from_numpy(nodes.groups).to(terms.device)
    return unseen.index_add(0, groups, shares * terms[nodes.members].exp()).log()


def positions_of(nodes: SeenNodes, parents: Ints, rows: Ints, forks: Ints) -> tuple[Ints, Ints]:
    """Return the seen nodes that are children of some `forks`, and the place of each one's fork.

    `parents` is the trie's, and fork n is in the history `rows[n]`.
    """
    keys, wanted = rows * len(parents) + forks, nodes.rows * len(parents) + parents[nodes.nodes]
    order = keys.argsort()
    places = order[keys.searchsorted(wanted, sorter=order).clip(max=len(keys) - 1)]
    found = (keys[places] == wanted).nonzero()[0]
    return found, places[found]


class RepeatTerm(nn.Module):
    """A model that is served with the term must be trained and distilled with it too.

    Otherwise the seen items, whose logits the term overrides, would take much of the loss.
    """

    def __init__(self, answers: Answers, fit: RepeatFit | None, *, learns: bool = False) -> None:
        """Without a `fit`, it changes nothing. It leaves out the model's weight."""
        super().__init__()
        self._answers, self._counts = answers, NodeCounts(answers.trie, answers.prompter.catalog)
        self.latent = nn.Parameter(
            torch.tensor(fit.weights if fit else []) / _RATE, requires_grad=learns
        )

    def as_fit(self) -> RepeatFit:
        return RepeatFit((_RATE * self.latent).tolist())

    def adder(
        self,
        batch: list[Example],
        counted: Tensor,
        tokens: Ints | None = None,
        rows: Tensor | slice = slice(None),
    ) -> Callable[[Tensor], Tensor]:
        """Return what adds the term to logits at the `counted` positions, over `tokens` or all.

        With `rows`, the logits are those of just these among the counted positions.
        """
        if not len(self.latent):
            return lambda logits: logits
        at, trie = self._answers.positions(batch), self._answers.trie
        prefixes = [each.items[:end] for each in batch for end in range(1, len(each.items))]
        used, history = np.unique(at.rows, return_inverse=True)
        seen = seen_items(self._counts.catalog, [prefixes[row] for row in used])
        nodes = self._counts.along_paths(seen)
        found, places = positions_of(nodes, trie.parent, history, trie.parent[at.nodes])
        kept, row_of = counted.cpu().nonzero()[rows], torch.full(counted.shape, -1)
        row_of[*kept.T] = torch.arange(len(kept))
        at_rows = row_of[at.counted].numpy()[places]
        found, at_rows = found[at_rows >= 0], at_rows[at_rows >= 0]
        columns = trie.token[nodes.nodes[found]].astype(np.int64)
        columns = columns if tokens is None else tokens.searchsorted(columns)
        values = log_factors(nodes, terms_of(seen, _RATE * self.latent))[found]
        where = torch.from_numpy(at_rows), torch.from_numpy(columns)
        return lambda logits: logits.index_put(where, values.to(logits), accumulate=True)
