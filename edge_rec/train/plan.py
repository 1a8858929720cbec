"""What `train` is to do, with every default resolved."""

from dataclasses import dataclass, replace

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.options import PromptOptions, default_item_format
from edge_rec.prompts.spec import PromptSpec
from edge_rec.train.options import TrainOptions
from edge_rec.train.recipe import (
    FineTuneRecipe,
    Recipe,
    built_in,
    built_in_fine_tuning,
    read_recipe,
)


@dataclass(frozen=True)
class TrainingPlan:
    dataset: Dataset
    spec: PromptSpec
    recipe: Recipe | FineTuneRecipe
    """With what the options say of its minutes and of LoRA."""
    options: TrainOptions
    base: Checkpoint | None = None
    teacher: Checkpoint | None = None

    @property
    def needs_teacher(self) -> bool:
        """Whether it learns from a small model that is still to be trained."""
        return isinstance(self.recipe, FineTuneRecipe) and self.recipe.teacher and not self.teacher

    @property
    def makes_codes(self) -> bool:
        return self.spec.own_codes and not self.dataset.codes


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
            unknown = "<a_0>" not in base.tokenizer.vocabulary
            spec = replace(
                spec, own_codes=spec.item_format == "semantic" and not dataset.codes and unknown
            )
        recipe = recipe or built_in_fine_tuning()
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
    plan = TrainingPlan(dataset, spec, recipe, options, base)
    if options.teacher and not plan.needs_teacher:
        raise UserError("--teacher has no effect: the recipe does not say `teacher = true`.")
    return replace(plan, teacher=open_checkpoint(options.teacher)) if options.teacher else plan


def plan_small_model(
    dataset: Dataset, history: int | None, options: TrainOptions, minutes: float | None = None
) -> TrainingPlan:
    """The built-in model with one token an item: a teacher, and a baseline."""
    prompt = PromptOptions().replace(item_format="atomic", history=history)
    own = TrainOptions(minutes=minutes, seed=options.seed, device=options.device)
    return plan_training(dataset, prompt, own)
