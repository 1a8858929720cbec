"""A teacher that reads titles recommends items that the log says nothing about."""

import random
from dataclasses import replace

import numpy as np

from edge_rec import Recommender
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.options import PromptOptions
from edge_rec.training.recipe import RankerRecipe, built_in
from tests.support.models import to_gguf, train_model


def test_a_student_finds_an_item_by_its_title_alone(tmp_path, few_steps):
    """A user keeps to one brand. The last item of each brand is only ever a test target."""
    rng, brands = random.Random(0), 12
    titles = {str(n): f"brand{n % brands} part{n}" for n in range(5 * brands)}
    sequences = {
        str(user): (
            *(str(user % brands + brands * n) for n in rng.sample(range(4), 4)),
            str(user % brands + 4 * brands),
        )
        for user in range(3 * brands)
    }
    shorter = {"epochs": 7, "layers": 1, "width": 96, "heads": 3, "feed_forward": 32}
    recipe = built_in("atomic").model_copy(
        update=shorter | {"ranker": RankerRecipe(width=32, epochs=2)}
    )

    def hit_rate(dataset):
        train_model(dataset, tmp_path / "c", prompt=PromptOptions(), recipe=recipe)
        with Recommender(
            to_gguf(tmp_path / "c", dataset, tmp_path / "m", prompt=PromptOptions())
        ) as loaded:
            return np.mean(
                [s[-1] in [i.id for i in loaded.recommend(s[:-1], 3)] for s in sequences.values()]
            )

    titled = Dataset("Brands", sequences, titles)
    assert hit_rate(titled) > 0.8 and hit_rate(replace(titled, titles={})) < 0.2
