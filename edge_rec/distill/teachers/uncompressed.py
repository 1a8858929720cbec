"""The teacher of a compressed or rounded model: the language model that it was made from."""

import numpy as np
import torch
from torch import Tensor

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.core.errors import UserError
from edge_rec.distill.answers import Answers
from edge_rec.distill.examples import Example, as_tensors
from edge_rec.scoring.torch_twin import RepeatTerm
from edge_rec.distill.student import FunctionalModel
from edge_rec.distill.teachers.teacher import Targets
from edge_rec.prompts.prompter import Prompter


class UncompressedTeacher:
    """For titles it gives a target at each fork, and otherwise before each token of an item."""

    def __init__(self, model: FunctionalModel, prompter: Prompter) -> None:
        self._model, self._answers = model, Answers(prompter)
        self._term = RepeatTerm(self._answers, prompter.catalog.repeats_at_forks)

    @torch.no_grad()
    def targets(self, batch: list[Example]) -> Targets:
        (tokens, labels), answers, rows = as_tensors(batch), self._answers, self._model.rows
        if answers.forks:
            counted, _, nodes = answers.positions(batch)
        else:
            counted, nodes = torch.isin(labels, torch.from_numpy(answers.tokens)), np.empty(0, int)
        add_term = self._term.adder(batch, counted, rows.numpy())

        def scored(logits: Tensor) -> Tensor:
            return add_term(answers.scored(logits, nodes, rows.numpy()))

        states, logits = self._model(tokens, counted)
        return Targets(
            counted, rows, scored(logits).softmax(1, dtype=torch.float32), scored, states
        )


def check_teacher(teacher: Checkpoint, student: Checkpoint) -> None:
    wanted, found = ((c.config.vocab_size, c.tokenizer.vocabulary) for c in (student, teacher))
    if found != wanted:
        raise UserError(
            f"{teacher.name} has other tokens than {student.name}, so it cannot teach it."
        )
