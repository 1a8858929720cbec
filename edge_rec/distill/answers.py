"""Where the answers of a batch are scored: at every token, or for titles at the forks alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edge_rec.distill.examples import IGNORED, Example
from edge_rec.prompts.catalog import Ints
from edge_rec.scoring.forks import Forks
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.trie import Trie

_IMPOSSIBLE = -1e4
"""A token that is no child of a fork has this logit. It is finite, so that 0 times it is 0."""


class Positions(NamedTuple):
    """These are the R positions of a batch after which an answer's token is scored."""

    counted: Tensor
    """(examples, length): true at those positions, in the layout of `as_tensors`."""
    rows: Ints
    """(R,): the history before each, counted over all the items of the batch's histories."""
    nodes: Ints
    """(R,): the trie node that the answer's token leads to."""


class Answers:
    """A catalogue that has a scoring fit is scored as `scoring/forks.py` defines it."""

    def __init__(self, prompter: Prompter) -> None:
        self.prompter, catalog = prompter, prompter.catalog
        self.forks = Forks(catalog) if catalog.fit else None
        if self.forks and catalog.fit:
            self._log_weights, self._priors = (
                np.log(self.forks.weights),
                self.forks.priors(catalog.fit),
            )
            self.scale: float | Tensor = catalog.fit.scale
        self.paths = self.forks.choices if self.forks else catalog.paths
        self.trie = self.forks.trie if self.forks else Trie(catalog.paths)
        self.tokens = np.unique(self.paths.tokens)
        """These are the tokens that are scored anywhere."""
        self._nodes = np.zeros(len(catalog.paths.tokens), np.int64)
        """Each token of the catalogue's paths has its node here, or 0 if it is not scored."""
        self._nodes[self.forks.places if self.forks else ...] = self.trie.nodes_along(self.paths)

    def positions(self, batch: list[Example]) -> Positions:
        example, position, rows, nodes = np.array([*self._scored(batch)]).T
        counted = torch.zeros(len(batch), max(len(e.tokens) for e in batch) - 1, dtype=torch.bool)
        counted[example, position] = True
        return Positions(counted, rows, nodes)

    def _scored(self, batch: list[Example]) -> Iterator[tuple[int, int, int, int]]:
        """Every labelled item but the first counts, while its tokens are those of its answer."""
        paths, first_row = self.prompter.catalog.paths, 0
        for number, example in enumerate(batch):
            *history, answer = example.items
            end = len(example.tokens) - len(paths[answer])
            starts = [*self.prompter.item_starts(history)[1:], end]
            for row, (item, start) in enumerate(zip(example.items[1:], starts, strict=True)):
                nodes = self._nodes[paths.starts[item] : paths.starts[item + 1]].tolist()
                for place, (token, node) in enumerate(zip(paths[item], nodes, strict=True), start):
                    if node and example.labels[place] != IGNORED:
                        yield number, place - 1, first_row + row, node
                    if example.tokens[place] != token:
                        break
            first_row += len(history)

    def cross_entropy(self, scored: Tensor, nodes: Ints) -> Tensor:
        """Return the summed −log p of `nodes`, from `scored` logits over `tokens`."""
        taken = torch.from_numpy(self.tokens.searchsorted(self.trie.token[nodes]))
        return functional.cross_entropy(scored, taken.to(scored.device), reduction="sum")

    def scored(self, logits: Tensor, nodes: Ints, tokens: Ints) -> Tensor:
        """Return the logits that rank the siblings of `nodes`, from the model's over `tokens`."""
        if not self.forks:
            return logits
        children, counts = self.trie.children(self.trie.parent[nodes])
        rows = np.arange(len(nodes)).repeat(counts)
        columns = tokens.searchsorted(self.trie.token[children])
        shares, priors = (
            torch.from_numpy(values[children]).float().to(logits.device)
            for values in (self._log_weights, self._priors)
        )
        scored = torch.full(logits.shape, _IMPOSSIBLE, device=logits.device)
        scored[rows, columns] = self.scale * (logits[rows, columns].float() - priors) + shares
        return scored
