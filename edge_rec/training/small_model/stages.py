"""Trains the small model in two stages: a ranker, and then a student with that as its teacher."""

import random
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from transformers import LlamaConfig, PreTrainedModel

from edge_rec.distill.examples import sequence_examples
from edge_rec.distill.job import TrainingJob
from edge_rec.distill.loop import Trainer, TrainingState, mean_loss
from edge_rec.distill.objectives.next_token import NextToken
from edge_rec.distill.objectives.soft_targets import SoftTargets
from edge_rec.distill.schedule import Schedule
from edge_rec.distill.teachers.ranker.model import Ranker, bidirectional_epoch
from edge_rec.distill.teachers.ranker.sampled_softmax import SampledSoftmax
from edge_rec.distill.teachers.ranker.teacher import RankerTeacher
from edge_rec.distill.teachers.text import TextTeacher
from edge_rec.evaluation.baselines.similar import ItemSimilarity
from edge_rec.training.recipe import RankerRecipe, built_in
from edge_rec.training.small_model.scratch import item_prompter, new_config
from edge_rec.training.small_model.widened import WidenedRanker

_MOST_REPEATED = 0.01
_FIRST_SHARE = 0.4
"""The largest share of the time that the ranker may take."""
_SAMPLE = 64
_SECOND = "Learning from the teacher"


def train_in_stages(
    model: PreTrainedModel, job: TrainingJob, ranking: RankerRecipe, schedule: Schedule
) -> tuple[TrainingState, TrainingState, list[float] | None]:
    """Fill `model` with what the stages learn. Return their ends and the teacher's weights."""
    allowed, spec = job.budget.seconds_left, job.prompter.spec
    first, config = job.first_stage("ranker", _FIRST_SHARE), model.config
    if spec.item_format == "semantic":
        coded = replace(job.dataset, titles={})  # An item with only a title is in no list.
        prompter, tokenizer = item_prompter(coded, spec.history)
        first = replace(first, prompter=prompter)
        config = new_config(built_in("ranker-blocks"), tokenizer)
    teacher, before = _make_teacher(first, config, ranking, model, job)

    # The ranker's time counts, even if it was spent before a stop.
    job = replace(job, budget=job.budget.at_most(allowed - before.seconds))
    if spec.item_format == "semantic":
        objective = SoftTargets(model, teacher)
        trainer = Trainer(model, objective, job.sized(schedule), _SECOND)
        end = trainer.fit(job, partial(teacher.student_epoch, job))
    else:
        # It is validated once more at the end, which takes about as long as twice before.
        job = replace(job, budget=job.budget.less(2 * before.check_seconds))
        end = _train_atomic_student(model, job, teacher, job.sized(schedule, teacher.copies(job)))
    return before, end, [*teacher.weights] if isinstance(teacher, TextTeacher) else None


def _make_teacher(
    job: TrainingJob,
    config: LlamaConfig,
    ranking: RankerRecipe,
    model: PreTrainedModel,
    student: TrainingJob,
) -> tuple[RankerTeacher, TrainingState]:
    prompter = job.prompter
    repeated = _share_repeated(job.sequences, prompter.spec.history)
    titled = [bool(student.dataset.titles.get(item)) for item in prompter.catalog.ids]
    has_titles = 2 * sum(titled) > len(titled)
    similarity = ItemSimilarity(student.dataset, prompter.catalog.ids) if has_titles else None
    ranker = Ranker(
        config,
        ranking.width,
        SampledSoftmax(prompter, config.vocab_size),
        [job.dataset.codes.get(item, ()) for item in prompter.catalog.ids],
        dropout=ranking.dropout,
        unseen_only=repeated <= _MOST_REPEATED,
        words=similarity.words if similarity else None,
    ).to(model.device)
    trainer = Trainer(ranker, ranker, job.sized(ranking), "Training the ranker")
    end = trainer.fit(job, partial(bidirectional_epoch, job, config.eos_token_id))
    trainer.save(job.resume)
    if not similarity:
        return RankerTeacher(student.prompter, ranker, prompter.pieces.opening, job.sequences), end
    teacher = TextTeacher(student.prompter, ranker, job, similarity)
    if ranking.weights:
        teacher.weights = ranking.weights
    elif not job.validation_is_learned:
        teacher.fit(student, job.validation)
    return teacher, end


def _train_atomic_student(
    model: PreTrainedModel, job: TrainingJob, teacher: RankerTeacher, schedule: Schedule
) -> TrainingState:
    sample = sequence_examples(job.prompter, job.sequences[:_SAMPLE], random.Random(job.seed))
    student = WidenedRanker(model.config, teacher, sample[:_SAMPLE]).to(model.device)
    trainer = Trainer(student, student, schedule, _SECOND)
    end = trainer.fit(job, partial(teacher.student_epoch, job))
    model.model.load_state_dict(student.folded())
    loss = mean_loss(NextToken(model.eval(), student.scorer), trainer.validation_batches)
    return replace(end, validation_loss=loss)


def _share_repeated(sequences: Iterable[list[int]], history: int) -> float:
    """Return the share of the answers that are in their own history."""
    repeats = [s[n] in s[max(0, n - history) : n] for s in sequences for n in range(1, len(s))]
    return sum(repeats) / len(repeats)
