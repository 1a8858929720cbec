"""With held-out targets changed at random, nothing that is learned may change."""

import json
import random
from dataclasses import replace

import pytest

from edge_rec.distill import loop
from edge_rec.distill.teachers.text import TextTeacher
from edge_rec.prompts.options import PromptOptions
from edge_rec.scoring.fit import RepeatFit
from edge_rec.training.recipe import RankerRecipe, built_in
from edge_rec.training.sasrec import write_sasrec_lists
from tests.support.datasets import tiny_dataset
from tests.support.models import factor, train_model

DATASET = tiny_dataset(users=24)


@pytest.fixture(params=["test", "test and validation"])
def datasets(request, monkeypatch):
    """Validation may choose the epoch and a few weights, so where it changes it does not."""
    count, rng = len(request.param.split(" and ")), random.Random(0)
    if count == 2:
        monkeypatch.setattr(loop.Trainer, "_validation_loss", lambda self, _: -self._at.epochs)
        monkeypatch.setattr(
            "edge_rec.training.learning.fit_repeat_term", lambda *_: RepeatFit.constant(-2)
        )
        monkeypatch.setattr(TextTeacher, "fit", lambda *_: None)
    changed = {
        user: (*items[:-count], *rng.choices(DATASET.items, k=count))
        for user, items in DATASET.sequences.items()
    }
    return {"original": DATASET, "changed": replace(DATASET, sequences=changed)}


def weights_of(folder):
    files = sorted(folder.glob("*.safetensors"))
    assert files
    return [file.read_bytes() for file in files]


@pytest.mark.parametrize("item_format", ["atomic", "semantic"])
def test_the_two_stages_and_distillation_see_no_target(datasets, tmp_path, item_format):
    shorter = {"epochs": 2, "layers": 1, "ranker": RankerRecipe(width=32, epochs=2)}
    shorter |= {"width": 96, "heads": 3, "feed_forward": 64}
    recipe, prompt = built_in(item_format).model_copy(update=shorter), PromptOptions()
    for name, dataset in datasets.items():
        train_model(dataset, tmp_path / name, prompt=prompt, recipe=recipe)
        small = tmp_path / f"{name}-small"
        factor(tmp_path / name, dataset, small, prompt, method="distill", minutes=99)
    for ending in ("", "-small"):
        original, changed = (weights_of(tmp_path / f"{name}{ending}") for name in datasets)
        assert original == changed


def test_sasrec_sees_no_target(datasets, tmp_path):
    for name, dataset in datasets.items():
        write_sasrec_lists(dataset, "valid", tmp_path / name, history=None, k=10, seed=0)
    files = ((tmp_path / name / "sasrec.jsonl").read_text().splitlines() for name in datasets)
    original, changed = ([json.loads(line)["items"] for line in lines] for lines in files)
    assert original == changed
