"""What teachers predict, and the token targets that follow from it."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from edge_rec.checkpoint.tokenizer import CheckpointTokenizer
from edge_rec.data.dataset import Dataset
from edge_rec.distill.examples import sequence_examples
from edge_rec.distill.teachers.item_teacher import ItemTeacher
from edge_rec.distill.teachers.ranker import sampled_softmax
from edge_rec.distill.teachers.ranker.model import Ranker
from edge_rec.distill.teachers.ranker.teacher import RankerTeacher
from edge_rec.prompts.encoding import build_prompter
from edge_rec.prompts.options import PromptOptions
from edge_rec.training.recipe import built_in
from edge_rec.training.small_model.scratch import item_prompter, new_config, new_tokenizer

SEQUENCES = [[0, 1, 2, 3], [0, 1, 4], [0, 1, 5, 2], [5, 2, 6, 7], [5, 2]]
# Items 1 and 2 share a code, and 6 has a level more.
CODES = ["a1 b1", "a1 b2", "a1 b2", "a2 b1", "a2 b2", "a3 b1", "a1 b3 c1", "a1 b3 c2"]
DATASET = Dataset(
    "Few",
    {str(n): (*map(str, sequence), "6", "7") for n, sequence in enumerate(SEQUENCES)},
    codes={str(n): tuple(f"<{t[0]}_{t[1]}>" for t in code.split()) for n, code in enumerate(CODES)},
)


def teacher_of(sequences):
    torch.manual_seed(0)
    prompter, tokenizer = item_prompter(DATASET, None)
    config = new_config(built_in("atomic"), tokenizer)
    softmax = sampled_softmax.SampledSoftmax(prompter, config.vocab_size)
    ranker = Ranker(config, 32, softmax, list(DATASET.codes.values()), dropout=0, unseen_only=True)
    return RankerTeacher(prompter, ranker, prompter.pieces.opening, sequences)


def gain(history, item, sequences):
    """How much likelier the item is than it would be without those sequences."""
    taught, plain = (teacher_of(s).item_probabilities([history])[-1] for s in (sequences, [[6, 7]]))
    return (taught[item] - plain[item]).item()


def test_a_pair_raises_its_item_from_its_second_time_and_more_when_recent():
    assert gain([0], 1, [[0, 1]]) == pytest.approx(0)
    assert gain([3, 0], 1, [[0, 1]] * 3) > gain([0, 3], 1, [[0, 1]] * 3) > 0.05
    assert gain([0], 1, [[0, 1]] * 3) > gain([1], 0, [[0, 1]] * 3) > 0.05


def test_a_prediction_leaves_out_seen_items_and_sees_only_its_own_past():
    teacher, asked = teacher_of(SEQUENCES), [[5, 0, 3], [1, 4]]
    pasts = [s[: n + 1] for s in asked for n in range(len(s))]
    for past, found in zip(pasts, teacher.item_probabilities(asked), strict=True):
        assert torch.allclose(found, teacher.item_probabilities([past])[-1], atol=1e-6)
        assert found[past].sum() == 0 and found.sum() > 0.01


def test_a_sample_holds_the_pairs_and_stands_for_the_rest(monkeypatch):
    prompter = (teacher := teacher_of(SEQUENCES)).answers.prompter
    monkeypatch.setattr(sampled_softmax, "_NEGATIVES", len(teacher.table) / 4)
    examples, rng = (
        sequence_examples(prompter, [[5, 7]], random.Random(0)),
        np.random.default_rng(0),
    )
    weights = torch.zeros(400, len(teacher.table))
    for row in weights:
        batch = teacher.batch(examples, rng)
        row[batch.ids] = batch.offsets.exp()
    weights = weights[:, teacher.ranker.softmax.item_tokens]
    assert (weights[:, [2, 5, 7]] == 1).all()
    assert (weights[:, 3] == 0).any() and weights.mean(0).tolist() == pytest.approx(
        [1] * 8, abs=0.3
    )


class ByLastItem(ItemTeacher):
    table = torch.rand(len(CODES), len(CODES), generator=torch.Generator().manual_seed(0))

    def item_probabilities(self, histories):
        return self.table[[item for history in histories for item in history]]


@pytest.mark.parametrize(
    "asked", [{}, {"template": "Had {history}. Next: ", "separator": ", ", "terminator": "."}]
)
def test_a_token_has_the_probability_of_the_items_whose_paths_go_on_with_it(asked):
    spec = PromptOptions(**asked).completed("semantic")
    tokenizer = CheckpointTokenizer(new_tokenizer(spec, DATASET, 260))
    prompter = build_prompter(spec, DATASET, tokenizer, 99)
    paths = [prompter.catalog.paths[item] for item in range(len(CODES))]
    batch = sequence_examples(prompter, [[0, 6, 1, 5, 7], [3, 2]] * 4, random.Random(0))
    targets = ByLastItem(prompter).targets(batch)
    starts = {path[0] for path in paths}
    assert len(targets.probabilities) >= sum(2 * (len(e.items) - 1) for e in batch)
    for (number, at), row in zip(targets.counted.nonzero(), targets.probabilities, strict=True):
        tokens, items = batch[number].tokens, batch[number].items
        begun = [place for place in range(at + 2) if tokens[place] in starts]
        prefix, wanted = tokens[begun[-1] : at + 1], Counter()
        for path, share in zip(paths, ByLastItem.table[items[len(begun) - 2]], strict=True):
            if path[: len(prefix)] == prefix:
                wanted[path[len(prefix)]] += share.item()
        shares = [wanted[token] / wanted.total() for token in targets.tokens.tolist()]
        assert (row / row.sum()).tolist() == pytest.approx(shares, abs=1e-5)
