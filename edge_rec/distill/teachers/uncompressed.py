"""The teacher of a compressed or rounded model: the language model that it was made from."""

import torch

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.core.errors import UserError
from edge_rec.distill.answers import Answers, BatchScorer
from edge_rec.distill.examples import Example, as_tensors
from edge_rec.distill.student import FunctionalModel
from edge_rec.distill.teachers.teacher import Targets


class UncompressedTeacher:
    """For titles it gives a target at each fork, and otherwise before each token of an item."""

    def __init__(self, model: FunctionalModel, answers: Answers) -> None:
        self._model, self._answers, self._scorer = model, answers, BatchScorer(answers)

    @torch.no_grad()
    def targets(self, batch: list[Example]) -> Targets:
        (tokens, labels), answers, rows = as_tensors(batch), self._answers, self._model.rows
        if answers.forks:
            counted = answers.positions(batch).counted
        else:
            counted = torch.isin(labels, torch.from_numpy(answers.tokens))
        scored = self._scorer.for_batch(batch, counted, rows.numpy())
        states, logits = self._model(tokens, counted)
        probabilities = scored(logits).softmax(1, dtype=torch.float32)
        return Targets(counted, rows, probabilities, scored, states)


def check_teacher(teacher: Checkpoint, student: Checkpoint) -> None:
    wanted, found = ((c.config.vocab_size, c.tokenizer.vocabulary) for c in (student, teacher))
    if found != wanted:
        raise UserError(
            f"{teacher.name} has other tokens than {student.name}, so it cannot teach it."
        )
