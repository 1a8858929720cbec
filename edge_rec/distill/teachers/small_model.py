"""A trained model with one token an item, as the teacher of a pretrained one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from edge_rec.checkpoint.checkpoint import Checkpoint, prompter_for
from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.distill.teachers.item_teacher import ItemTeacher
from edge_rec.prompts.catalog import Catalog, Ints
from edge_rec.prompts.options import PromptOptions
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.trie import ROOT
from edge_rec.scoring.fit import ScoringFit
from edge_rec.scoring.scorer import PlainScorer
from edge_rec.scoring.torch_twin import Choices, TorchScorer


def _teacher_prompter(checkpoint: Checkpoint, dataset: Dataset) -> Prompter:
    spec = checkpoint.metadata.spec
    has_text = spec and (spec.separator or spec.closing or spec.titles)
    if not spec or spec.item_format != "atomic" or has_text:
        raise UserError(
            f"{checkpoint.name} cannot be a teacher. Make one with `edge-rec train "
            "--item-format atomic` and no other prompt flag, or leave out --teacher."
        )
    return prompter_for(checkpoint, dataset, PromptOptions())


def _tokens_of(catalog: Catalog, items: Sequence[str]) -> Ints:
    return catalog.paths.tokens[catalog.paths.starts[catalog.numbers(items)]]


@torch.no_grad()
def _head_rows(model: PreTrainedModel, tokens: Ints) -> Tensor:
    identity = torch.eye(model.config.hidden_size, device=model.device)
    return model.lm_head(identity).T[torch.from_numpy(tokens).to(model.device)]


def item_vectors(teacher: Checkpoint, dataset: Dataset) -> Tensor:
    """Return the (items, width) rows of the teacher's head, in the dataset's order."""
    tokens = _tokens_of(_teacher_prompter(teacher, dataset).catalog, dataset.items)
    return _head_rows(teacher.model(), tokens).cpu()


class SmallModelTeacher(ItemTeacher):
    def __init__(
        self,
        student: Prompter,
        fit: ScoringFit,
        checkpoint: Checkpoint,
        dataset: Dataset,
        device: torch.device,
    ) -> None:
        super().__init__(student, fit)
        prompter = _teacher_prompter(checkpoint, dataset)
        self._opening = prompter.pieces.opening
        self._numbers = np.array(prompter.catalog.numbers(student.catalog.ids))
        self._item_tokens = _tokens_of(prompter.catalog, student.catalog.ids)
        self._scorer = TorchScorer(PlainScorer(prompter, checkpoint.metadata.fit.plain))
        self._model = checkpoint.model().requires_grad_(False).to(device)
        self.table = _head_rows(self._model, self._item_tokens)
        """The (items, width) rows of the teacher's head."""

    @torch.no_grad()
    def item_probabilities(self, histories: Sequence[Sequence[int]]) -> Tensor:
        prompts = [torch.tensor([*self._opening, *self._item_tokens[list(h)]]) for h in histories]
        tokens = nn.utils.rnn.pad_sequence(prompts, batch_first=True).to(self.table.device)
        states = self._model.model(tokens, use_cache=False).last_hidden_state
        start = len(self._opening)
        after_items = [row[start : len(p)] for row, p in zip(states, prompts, strict=True)]
        own = [self._numbers[list(history)].tolist() for history in histories]
        prefixes = [history[:end] for history in own for end in range(1, len(history) + 1)]
        rows = np.arange(len(prefixes))
        choices = Choices(rows, np.full_like(rows, ROOT), prefixes, rows)
        scored = self._scorer.for_choices(choices, None)
        logits = scored(self._model.lm_head(torch.cat(after_items)))
        return logits[:, self._item_tokens].softmax(1)
