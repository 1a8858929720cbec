"""Keeping the model that a study trained under the release d2c3424, whose keys had no revision.

The other steps are cheap beside training, and are simply made again.
"""

import logging

from edge_rec.checkpoint.metadata import CheckpointMetadata
from edge_rec.core.reading import digest
from edge_rec.study.step_cache import StepCache
from edge_rec.study.study_file import Study
from edge_rec.train.plan import TrainingPlan
from edge_rec.train.recipe import FineTuneRecipe, Recipe

log = logging.getLogger(__name__)

_PROMPT_KEYS = (
    *("item_format", "template", "separator", "terminator"),
    *("history", "descriptions", "item_tokens", "prompt_tokens"),
)
_NEWER_RECIPE_KEYS = ("teacher", "base_weight")


def adopt_released_model(
    cache: StepCache, name: str, key: str, study: Study, plan: TrainingPlan
) -> None:
    """Record the checkpoint under today's `key`, if it was trained from the same inputs."""
    dataset, options = plan.dataset, plan.options
    prompt = dict.fromkeys(_PROMPT_KEYS) | study.settings.prompt.given
    items = digest([dataset.titles, dataset.descriptions, dataset.codes])
    data = [dataset.sequences_digest, items, prompt]
    recipe = study.recipe and _as_released(study.recipe)
    inputs: list[object] = [data, recipe, options.minutes, options.seed]
    inputs += [plan.base.digest] if plan.base else []
    if not cache.is_current(name, digest(["0.1.0", inputs])):
        return
    # That key left out the defaults, so they are read from the checkpoint.
    stored = CheckpointMetadata.read(cache.folder / name)
    if (stored.spec, stored.provenance["training"]["recipe"]) == (
        plan.spec,
        _as_released(plan.recipe),
    ):
        log.info(
            "Keeping %s, which an earlier release trained. Delete it to train again.",
            cache.folder / name,
        )
        cache.record(name, key)


def _as_released(recipe: Recipe | FineTuneRecipe) -> dict[str, object]:
    return {key: v for key, v in recipe.model_dump().items() if v or key not in _NEWER_RECIPE_KEYS}
