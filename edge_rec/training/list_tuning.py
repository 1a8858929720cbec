"""Fine-tuning a pretrained model to write the small model's top-K lists, a title on each line.

A model spells a title correctly only after it has written it many times. So the lists hold only as
many distinct items as there is time to learn, and the history's own, which can be copied.
"""

import random
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedModel

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.estimate import Estimate
from edge_rec.distill.examples import Example, list_example
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.loop import Trainer, TrainingState
from edge_rec.distill.objectives.next_token import NextToken
from edge_rec.distill.teachers.item_teacher import ItemTeacher
from edge_rec.distill.teachers.small_model import SmallModelTeacher
from edge_rec.prompts.prompter import Prompt, Prompter
from edge_rec.runtime.options import Answering
from edge_rec.training.pretrained import uses_bfloat16
from edge_rec.training.recipe import FineTuneRecipe

_LISTS_AN_ITEM = 8
"""The lists hold one item for this many examples that there is time for."""
_OPERATIONS_A_WEIGHT = 4
"""For each token, a frozen weight is used in one forward and one backward multiply-add."""
_VALIDATION_USERS, _SAMPLE, _PROMPTS_AT_ONCE = 32, 4096, 64


class TeacherLists:
    """Makes examples whose answer is a teacher's top K for the prompt's items."""

    def __init__(self, teacher: ItemTeacher, prompter: Prompter) -> None:
        self._teacher, self._prompter = teacher, prompter
        self._listed = np.ones(len(prompter.catalog.ids), bool)

    def limit_to(self, count: int, prompts: Sequence[Prompt]) -> None:
        """List only the `count` items with the largest sums of squared probability.

        Such an item is often both near the top of a list and the next item. On Industrial's
        validation targets, 200 of them keep 89% of the teacher's NDCG@10, and the 200 most popular
        items keep 75%.
        """
        usefulness = np.zeros(len(self._listed))
        for probabilities in self._probabilities(prompts):
            usefulness += probabilities**2
        self._listed[np.argsort(-usefulness)[count:]] = False

    def examples(self, prompts: Sequence[Prompt]) -> list[Example]:
        return [*map(self._example, prompts, self._probabilities(prompts))]

    def _probabilities(self, prompts: Sequence[Prompt]) -> Iterator[NDArray[np.float32]]:
        for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
            histories = [prompt.items for prompt in prompts[start : start + _PROMPTS_AT_ONCE]]
            ends = np.cumsum([*map(len, histories)]) - 1
            yield from self._teacher.item_probabilities(histories).cpu().numpy()[ends]

    def _example(self, prompt: Prompt, probabilities: NDArray[np.float32]) -> Example:
        items = np.union1d(self._listed.nonzero()[0], prompt.items)
        items = items[np.argsort(-probabilities[items])]
        # A title is written once, however many items share it.
        _, firsts = np.unique(self._teacher.answers.trie.leaf[items], return_index=True)
        return list_example(self._prompter, prompt, items[np.sort(firsts)[: Answering.k]])


def tune_for_lists(
    model: PreTrainedModel, teacher: Checkpoint, job: TrainingJob, recipe: FineTuneRecipe
) -> TrainingState:
    """Tune on every token of the lists. Validation is on the teacher's lists too."""
    prompter = job.prompter
    small = SmallModelTeacher(prompter, job.fit, teacher, job.dataset, model.device)
    lists = TeacherLists(small, prompter)

    def prompts(rng: random.Random) -> list[Prompt]:
        """Return a prompt for each user, which ends at a random item."""
        return [prompter.prompt(items[: rng.randint(1, len(items))]) for items in job.sequences]

    rng = random.Random(job.seed)
    sample = rng.choices(prompts(rng), k=min(_SAMPLE, 2 * len(job.sequences)))
    tokens = fmean(len(example.tokens) for example in lists.examples(sample[:_PROMPTS_AT_ONCE]))
    each = Estimate(_OPERATIONS_A_WEIGHT * model.num_parameters() * tokens).seconds(model.device)
    examples = min(recipe.epochs * len(job.sequences), job.budget.seconds_left / each)
    lists.limit_to(max(2 * Answering.k, int(examples / _LISTS_AN_ITEM)), sample)

    unseen = [prompter.prompt(case.items[:-1]) for case in job.validation[:_VALIDATION_USERS]]
    objective = NextToken(model, bfloat16=uses_bfloat16(recipe, model.device.type))
    trainer = Trainer(model, objective, recipe, "Learning lists", keep_initial_if_best=True)
    return trainer.fit(job, lambda rng: lists.examples(prompts(rng)), lists.examples(unseen))
