"""The objective for title answers: the cross-entropy against a teacher at the catalogue's forks.

It needs only the head's rows of the forks' children, and nothing is spent on forced tokens.
"""

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from edge_rec.distill.answers import BatchScorer, Positions
from edge_rec.distill.examples import Example, as_tensors
from edge_rec.distill.forward import autocast
from edge_rec.distill.teachers.item_teacher import ItemTeacher
from edge_rec.prompts.trie import ROOT
from edge_rec.scoring.fit import RepeatFit
from edge_rec.scoring.scale_fit import LIKELIEST

_ROW_RATE = 5.0
"""A row of the head learns at this multiple of the rate, as a share of the rows' size."""


class ForkLoss(nn.Module):
    """The scale, the repeat term and the head's rows of the forks learn along with the model.

    A title's first token, which is part of a brand, says little of the product. Its row must learn
    which histories lead to it.
    """

    def __init__(self, model: PreTrainedModel, teacher: ItemTeacher, *, bfloat16: bool) -> None:
        super().__init__()
        self.model, self._teacher, self._bfloat16 = model, teacher, bfloat16
        model.get_input_embeddings().weight.requires_grad_(False)
        self._first_rows = model.lm_head.weight.requires_grad_(False)[teacher.answers.tokens]
        self._row_unit = _ROW_RATE * self._first_rows.std().item()
        self.row_changes = nn.Parameter(torch.zeros_like(self._first_rows))
        first = teacher.answers.scorer.fit.repeats or RepeatFit.constant(0)
        self.scorer = BatchScorer(teacher.answers, first).to(model.device)

    def write_rows(self) -> Tensor:
        """Put the learned rows into the head, and so into a tied embedding. Return them."""
        rows = self._first_rows + self._row_unit * self.row_changes
        self.model.lm_head.weight[self._teacher.answers.tokens] = rows.detach()
        return rows

    def loss(self, batch: list[Example], rng: Generator, done: float) -> Tensor:
        targets = self._teacher.targets(batch)
        logits = self._logits(batch, self._teacher.answers.positions(batch))
        return functional.cross_entropy(logits, targets.probabilities)

    def validation_loss(self, batch: list[Example]) -> Tensor:
        """Return the summed −log p of the validation targets' titles, censored.

        `scoring/scale_fit.py` has the reason. The likeliest first tokens are the teacher's,
        so that they are the same for the given model and for every epoch.
        """
        answers, at = self._teacher.answers, self._teacher.answers.positions(batch)
        log_p = self._logits(batch, at).log_softmax(1)
        taken = torch.from_numpy(answers.tokens.searchsorted(answers.trie.token[at.nodes]))
        taken = taken.to(log_p.device)[:, None]
        is_first = answers.trie.parent[at.nodes] == ROOT
        firsts = self._teacher.targets(batch).probabilities[is_first]
        likeliest = firsts.topk(min(LIKELIEST, firsts.shape[1])).indices
        is_likely = (likeliest == taken[is_first]).any(1)
        others = log_p[is_first].scatter(1, likeliest, -torch.inf).logsumexp(1)
        whole = log_p.gather(1, taken)[is_likely[is_first.cumsum() - 1]]
        return -whole.sum() - others[~is_likely].sum()

    def _logits(self, batch: list[Example], at: Positions) -> Tensor:
        answers, counted, rows = self._teacher.answers, at.counted, self.write_rows()
        model, length = self.model, int(counted.any(0).nonzero()[-1]) + 1
        tokens = as_tensors(batch, model.device)[0][:, :length]
        with autocast(model.device.type, self._bfloat16):
            states = model.model(tokens, use_cache=False).last_hidden_state
        logits = states[counted[:, :length]].float() @ rows.T
        return self.scorer.for_batch(batch, counted, answers.tokens)(logits)
