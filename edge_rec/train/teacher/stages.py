"""The two stages, one after the other."""

import logging
import random
import time
from dataclasses import replace
from functools import partial

from transformers import LlamaConfig, PreTrainedModel

from edge_rec.train.examples import Example, batches, sequence_examples
from edge_rec.train.job import Lesson
from edge_rec.train.loop import Position, Trainer, mean_check
from edge_rec.train.objectives import NextToken
from edge_rec.train.recipe import RANKER_BLOCKS, Ranking, Schedule
from edge_rec.train.scratch import item_prompter, new_config
from edge_rec.train.teacher.code_distillation import Spelling
from edge_rec.train.teacher.ranker import Ranker, both_ways
from edge_rec.train.teacher.sampled_softmax import Vocabulary, share_repeated
from edge_rec.train.teacher.seen_penalty import Marked
from edge_rec.train.teacher.teacher import Teacher

log = logging.getLogger(__name__)

_MOST_REPEATED = 0.01
_FIRST_SHARE = 0.4
"""The most of the time that the ranker may take."""
_STIRRED = 0.4
"""The share of sequences that the second stage reads in a random order, to see new histories."""
_SAMPLE = 64
_SECOND = "Imitating the teacher"


def teach_in_stages(
    model: PreTrainedModel, lesson: Lesson, ranking: Ranking, schedule: Schedule
) -> tuple[Position, Position]:
    """Fill `model` with what the stages learn, and say where each of them ended."""
    allowed, spec = lesson.deadline - time.monotonic(), lesson.prompter.spec
    first, config = lesson.part("ranker", _FIRST_SHARE), model.config
    if spec.item_format == "semantic":
        coded = replace(lesson.dataset, titles={})  # An item with only a title is in no list.
        prompter, tokenizer = item_prompter(coded, spec.history)
        first, config = replace(first, prompter=prompter), new_config(RANKER_BLOCKS, tokenizer)
    teacher, before = _make_teacher(first, config, ranking, model)

    # The ranker's time counts, even if it was spent before a stop.
    deadline = min(lesson.deadline, time.monotonic() + allowed - before.seconds)
    # An atomic model is validated once more at the end, which takes about as long as twice before.
    lesson = replace(lesson, deadline=deadline - 2 * before.check_seconds)
    if spec.item_format == "semantic":
        spelling = Spelling(model, lesson.prompter, teacher, first.prompter)
        trainer = Trainer(model, spelling, lesson.sized(schedule), _SECOND)
        end = trainer.fit(lesson, partial(_stirred, lesson, 0))
    else:
        end = _mark(model, lesson, teacher, lesson.sized(schedule))
    return before, end


def _make_teacher(
    lesson: Lesson, config: LlamaConfig, ranking: Ranking, model: PreTrainedModel
) -> tuple[Teacher, Position]:
    prompter = lesson.prompter
    repeated = share_repeated(lesson.sequences, prompter.spec.history)
    if repeated > _MOST_REPEATED:
        log.info("%.0f%% of the items are repeats, so seen ones rank as any other.", 100 * repeated)
    ranker = Ranker(
        config,
        ranking.width,
        Vocabulary(prompter, config.vocab_size),
        [lesson.dataset.codes.get(item, ()) for item in prompter.catalog.ids],
        dropout=ranking.dropout,
        unseen_only=repeated <= _MOST_REPEATED,
    ).to(model.device)
    trainer = Trainer(ranker, ranker, lesson.sized(ranking), "Training the ranker")
    end = trainer.fit(lesson, partial(both_ways, lesson, config.eos_token_id))
    trainer.save(lesson.resume)
    return Teacher(ranker, lesson.sequences), end


def _mark(model: PreTrainedModel, lesson: Lesson, teacher: Teacher, schedule: Schedule) -> Position:
    sample = lesson.epoch(random.Random(lesson.seed))[:_SAMPLE]
    marked = Marked(model.config, teacher, sample).to(model.device)
    # The teacher gives the answers, so the last item is a history's end too.
    epoch = partial(_stirred, lesson, 1)
    end = Trainer(marked, marked, schedule, _SECOND).fit(lesson, epoch)
    model.model.load_state_dict(marked.folded())
    checks = batches(lesson.validation, schedule.batch_tokens, random.Random(lesson.seed))
    told = mean_check(NextToken(model.eval()), checks[: end.checks])
    return replace(end, validation_loss=told)


def _stirred(lesson: Lesson, ends: int, rng: random.Random) -> list[Example]:
    """An epoch, with each sequence's last item `ends` more times."""
    sequences = [rng.sample(s, len(s)) if rng.random() < _STIRRED else s for s in lesson.sequences]
    return sequence_examples(lesson.prompter, [s + s[-1:] * ends for s in sequences], rng)
