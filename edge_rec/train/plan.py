"""What `train` is to do, with every default resolved."""

from dataclasses import dataclass, replace

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.options import PromptOptions, default_item_format
from edge_rec.prompts.spec import PromptSpec
from edge_rec.train.options import TrainOptions
from edge_rec.train.recipe import FineTuneRecipe, Recipe, built_in, read_recipe


@dataclass(frozen=True)
class TrainingPlan:
    dataset: Dataset
    spec: PromptSpec
    recipe: Recipe | FineTuneRecipe
    """With what the options say of its minutes and of LoRA."""
    options: TrainOptions
    base: Checkpoint | None = None

    @property
    def makes_codes(self) -> bool:
        return self.spec.own_codes and not self.base


def plan_training(
    dataset: Dataset,
    prompt: PromptOptions,
    options: TrainOptions,
    recipe: Recipe | FineTuneRecipe | None = None,
) -> TrainingPlan:
    """`recipe` takes the place of the file that the options name."""
    recipe = recipe or read_recipe(options)
    base = open_checkpoint(options.base) if options.base else None
    if base:
        dataset = base.with_own_codes(dataset)
        if spec := base.metadata.spec:
            prompt.check(spec, base.name)
        else:  # Without the chat template: a plain prompt lets every item be an example.
            spec = prompt.completed(default_item_format(dataset, base.tokenizer.vocabulary))
        recipe = recipe or FineTuneRecipe()
    else:
        assert not isinstance(recipe, FineTuneRecipe)
        spec = prompt.completed(
            (recipe and recipe.item_format) or default_item_format(dataset, None)
        )
        spec = replace(spec, own_codes=spec.item_format == "semantic" and not dataset.codes)
        recipe = recipe or built_in(spec.item_format)
        recipe.check_ranker(spec.item_format)
    overrides = {"minutes": options.minutes, "lora_rank": options.lora}
    recipe = recipe.model_copy(update={key: value for key, value in overrides.items() if value})
    return TrainingPlan(dataset, spec, recipe, options, base)
