from edge_rec.study.migration import _as_released
from edge_rec.train.recipe import FineTuneRecipe


def test_a_fine_tuning_recipe_is_keyed_by_the_releases_own_settings():
    released = "optimizer epochs batch_tokens learning_rate weight_decay dropout minutes lora_rank"
    assert [*_as_released(FineTuneRecipe())] == [*released.split(), "precision"]
