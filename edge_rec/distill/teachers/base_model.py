"""The teacher for catching up on new data: the model as it was, mixed with the log's tokens.

A model that learned from a teacher ranks much worse after even a little of the log's tokens
alone. A token that it did not have is a whole target, since it has no probability to keep.
"""

import copy

import torch
from transformers import PreTrainedModel

from edge_rec.distill.answers import BatchScorer
from edge_rec.distill.examples import IGNORED, Example, as_tensors
from edge_rec.distill.objectives.next_token import NextToken
from edge_rec.distill.teachers.teacher import Targets


class BaseModelTeacher:
    def __init__(
        self,
        model: PreTrainedModel,
        weight: float,
        new_tokens: list[int],
        scorer: BatchScorer | None = None,
        *,
        bfloat16: bool,
    ) -> None:
        self._base = NextToken(copy.deepcopy(model).eval(), scorer, bfloat16=bfloat16)
        self._weight = weight
        self._new = torch.tensor(new_tokens, dtype=torch.long, device=model.device)

    @torch.no_grad()
    def targets(self, batch: list[Example]) -> Targets:
        _, labels = as_tensors(batch, self._new.device)
        answers = labels[counted := labels != IGNORED, None]
        before = self._base.logits(batch, counted)
        kept = self._weight * ~torch.isin(answers, self._new)
        mixed = before.index_fill_(1, self._new, -torch.inf).softmax(1).mul_(kept)
        every = torch.arange(mixed.shape[1], device=mixed.device)
        return Targets(counted, every, mixed.scatter_add_(1, answers, 1 - kept))
