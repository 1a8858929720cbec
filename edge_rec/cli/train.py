"""edge-rec train"""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from edge_rec.cli.options import Data, Index, Json, Seed, minutes_flag, with_spec_flags
from edge_rec.cli.terminal import plain, show
from edge_rec.core.errors import UserError, require_build_extra
from edge_rec.data.sources import load_dataset
from edge_rec.prompts.spec import PromptOptions
from edge_rec.train.options import Device


@with_spec_flags
def command(
    *,
    data: Data,
    out: Annotated[Path, Option(help="The checkpoint folder to write.")],
    recipe: Annotated[
        Path | None, Option(help="A TOML recipe.", show_default="a built-in one")
    ] = None,
    base: Annotated[
        str | None, Option(metavar="CHECKPOINT", help="Fine-tune this pretrained model.")
    ] = None,
    lora: Annotated[
        int | None, Option(min=1, metavar="RANK", help="Fine-tune by LoRA, not every weight.")
    ] = None,
    minutes: Annotated[float | None, minutes_flag("Stop training within this time.")] = None,
    device: Annotated[Device, Option(help="Where to train.")] = "cpu",
    prompt: PromptOptions,
    index: Index = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Train a small Llama recommender from scratch, or fine-tune a pretrained model."""
    started = time.monotonic()
    require_build_extra("`train`")
    if lora and not base:
        raise UserError("--lora adapts a pretrained model. Name one with --base.")
    from edge_rec.train.recipe import FineTuneRecipe, Recipe

    shape = Recipe.read(recipe) if recipe and not base else None
    tuning = FineTuneRecipe.read(recipe) if recipe and base else FineTuneRecipe()
    dataset = load_dataset(data, index)
    from edge_rec.checkpoint.opening import open_checkpoint
    from edge_rec.train.train import TrainOptions, fine_tune, train

    options = TrainOptions(minutes, seed, device, started)
    if base:
        tuning = tuning.model_copy(update={"lora_rank": lora or tuning.lora_rank})
        opened = open_checkpoint(base)
        result = fine_tune(opened, dataset, out, prompt=prompt, tuning=tuning, options=options)
    else:
        result = train(dataset, out, prompt=prompt, recipe=shape, options=options)
    text = (
        f"Wrote {out}: {result['parameters']:,} parameters, trained on {dataset.label} for "
        f"{result['epochs']:g} epochs. Kept epoch {result['chosen_epoch']:g}, where the "
        f"validation target's log-probability was {-result['validation_loss']:.3f}."
    )
    if first := result["ranker"]:
        text += f" Its ranker had {first['epochs']:g} epochs before that."
    show(result, json, lambda _: plain(text))
