"""Where the answers of a batch are scored: at every token, or for titles at the forks alone."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edge_rec.distill.examples import IGNORED, Example
from edge_rec.prompts.catalog import Ints
from edge_rec.prompts.prompter import Prompter
from edge_rec.scoring.fit import RepeatFit, ScoringFit
from edge_rec.scoring.scorer import CatalogueScorer, scorer_for
from edge_rec.scoring.torch_twin import Choices, TorchScorer


class Positions(NamedTuple):
    """The R positions of a batch after which an answer's token is scored."""

    counted: Tensor
    """(examples, length): true at those positions, in the layout of `as_tensors`."""
    rows: Ints
    """(R,): the history before each, counted over all the items of the batch's histories."""
    nodes: Ints
    """(R,): the trie node that the answer's token leads to."""


class Answers:
    """The positions at which a `fit` scores a prompter's answers."""

    def __init__(self, prompter: Prompter, fit: ScoringFit = ScoringFit()) -> None:
        self.prompter, catalog = prompter, prompter.catalog
        self.scorer = scorer = scorer_for(prompter, fit)
        self.forks = scorer.forks if isinstance(scorer, CatalogueScorer) else None
        self.paths, self.trie = self.forks.choices if self.forks else catalog.paths, scorer.trie
        self.tokens = np.unique(self.paths.tokens)
        """The tokens that are scored anywhere."""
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


class BatchScorer(TorchScorer):
    """Scores the logits of a batch of examples as the model's answers are scored."""

    def __init__(self, answers: Answers, learned: RepeatFit | None = None) -> None:
        super().__init__(answers.scorer, learned)
        self._answers = answers

    def for_batch(
        self,
        batch: list[Example],
        counted: Tensor,
        tokens: Ints | None = None,
        rows: Tensor | slice = slice(None),
    ) -> Callable[[Tensor], Tensor]:
        """Return the function that scores logits at the `counted` positions, over `tokens` or all.

        With `rows`, the logits are those of just these among the counted positions.
        """
        if not self.changes_logits:
            return lambda logits: logits
        at, trie = self._answers.positions(batch), self._answers.trie
        kept, row_of = counted.cpu().nonzero()[rows], torch.full(counted.shape, -1)
        row_of[*kept.T] = torch.arange(len(kept))
        at_rows = row_of[at.counted].numpy()
        if not (is_kept := at_rows >= 0).any():
            return lambda logits: logits
        prefixes = [each.items[:end] for each in batch for end in range(1, len(each.items))]
        used, history_of = np.unique(at.rows[is_kept], return_inverse=True)
        nodes, histories = trie.parent[at.nodes[is_kept]], [prefixes[row] for row in used]
        return self.for_choices(Choices(at_rows[is_kept], nodes, histories, history_of), tokens)
