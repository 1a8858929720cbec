"""A trained model with one token an item, as the teacher of a pretrained one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from edge_rec.checkpoint.checkpoint import Checkpoint, prompter_for
from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.distill.teachers.item_teacher import ItemTeacher
from edge_rec.prompts.options import PromptOptions
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.trie import ROOT
from edge_rec.scoring.fit import ScoringFit
from edge_rec.scoring.scorer import PlainScorer
from edge_rec.scoring.torch_twin import Choices, TorchScorer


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
        spec = checkpoint.metadata.spec
        has_text = spec and (spec.separator or spec.closing or spec.titles)
        if not spec or spec.item_format != "atomic" or has_text:
            raise UserError(
                f"{checkpoint.name} cannot be a teacher. Make one with `edge-rec train "
                "--item-format atomic` and no other prompt flag, or leave out --teacher."
            )
        prompter = prompter_for(checkpoint, dataset, PromptOptions())
        paths, self._opening = prompter.catalog.paths, prompter.pieces.opening
        self._numbers = np.array(prompter.catalog.numbers(student.catalog.ids))
        self._item_tokens = paths.tokens[paths.starts[self._numbers]]
        self._scorer = TorchScorer(PlainScorer(prompter, checkpoint.metadata.fit.plain))
        self._model = checkpoint.model().requires_grad_(False).to(device)
        rows = torch.from_numpy(self._item_tokens).to(device)
        identity = torch.eye(checkpoint.config.hidden_size, device=device)
        self.table: Tensor = self._model.lm_head(identity).T[rows]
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
