"""The two stages, one after the other."""

import logging
import random
import time
from dataclasses import replace
from functools import partial

from transformers import PreTrainedModel

from edge_rec.train.atomic.items import ItemModel, Vocabulary, share_repeated
from edge_rec.train.atomic.marks import Marked
from edge_rec.train.atomic.ranker import Ranker, both_ways
from edge_rec.train.examples import Example, batches, sequence_examples
from edge_rec.train.lesson import Lesson
from edge_rec.train.loop import Position, Trainer
from edge_rec.train.recipe import Ranking, Schedule

log = logging.getLogger(__name__)

_MOST_REPEATED = 0.01
_FIRST_SHARE = 0.7


def teach_items(
    model: PreTrainedModel, lesson: Lesson, ranking: Ranking, marking: Schedule
) -> Position:
    """Fill `model` with what the stages learn. The epochs and seconds are of both together."""
    prompter, config = lesson.prompter, model.config
    repeated = share_repeated(lesson.sequences, prompter.spec.history)
    unseen_only = repeated <= _MOST_REPEATED
    if not unseen_only:
        log.info(
            "%.0f%% of the items are repeats, so seen items rank as any other.", 100 * repeated
        )
    ranker = Ranker(
        config,
        ranking.width if unseen_only else config.hidden_size,
        Vocabulary(prompter, config.vocab_size),
        [lesson.dataset.codes.get(item, ()) for item in prompter.catalog.ids],
        dropout=ranking.dropout,
        unseen_only=unseen_only,
    ).to(model.device)
    allowed = lesson.deadline - time.monotonic()
    first = lesson.part("ranker", _FIRST_SHARE if unseen_only else 1)
    trainer = Trainer(ranker, ranker, lesson.sized(ranking), "Training the ranker")
    end = trainer.fit(first, partial(both_ways, lesson))
    finished: ItemModel = ranker
    if unseen_only:
        trainer.save(first.resume)
        rng = random.Random(lesson.seed)
        sample = batches(lesson.epoch(rng, 0), marking.batch_tokens, rng)[0]
        finished = marked = Marked(config, ranker, sample).to(model.device)
        trainer = Trainer(marked, marked, lesson.sized(marking), "Marking seen items")
        # The ranker's time counts, even if it was spent before a stop.
        deadline = min(lesson.deadline, time.monotonic() + allowed - end.seconds)
        last = trainer.fit(replace(lesson, deadline=deadline), partial(_to_their_ends, lesson))
        end = replace(
            last,
            epochs=end.epochs + last.epochs,
            chosen_epoch=end.chosen_epoch + last.chosen_epoch,
            seconds=end.seconds + last.seconds,
        )
    model.model.load_state_dict(finished.folded())
    return end


def _to_their_ends(lesson: Lesson, rng: random.Random, done: float) -> list[Example]:
    """The ranker gives the answers, so the last item is a history's end too."""
    return sequence_examples(lesson.prompter, [s + s[-1:] for s in lesson.sequences], rng)
