"""edge-rec train"""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from edge_rec.cli.options import Data, Index, Json
from edge_rec.cli.terminal import plain, show
from edge_rec.core.errors import require_build_extra
from edge_rec.data.sources import load_dataset
from edge_rec.prompts.options import PromptOptions
from edge_rec.train.options import TrainOptions
from edge_rec.train.recipe import read_recipe


def command(
    *,
    data: Data,
    out: Annotated[Path, Option(help="The checkpoint folder to write.")],
    options: TrainOptions,
    prompt: PromptOptions,
    index: Index = None,
    json: Json = False,
) -> None:
    """Train a small Llama recommender from scratch, or fine-tune a pretrained model."""
    started = time.monotonic()
    require_build_extra("`train`")
    recipe, dataset = read_recipe(options), load_dataset(data, index)
    from edge_rec.train.plan import plan_training
    from edge_rec.train.train import train

    result = train(plan_training(dataset, prompt, options, recipe), out, started)
    text = (
        f"Wrote {out}: {result['parameters']:,} parameters, trained on {dataset.label} for "
        f"{result['epochs']:g} epochs. "
    ) + (
        "It has learned the held-out items too, so it is for shipping, and `eval` refuses them."
        if options.all_data
        else f"Kept epoch {result['chosen_epoch']:g}, where the validation target's "
        f"log-probability was {-result['validation_loss']:.3f}."
    )
    if first := result["ranker"]:
        text += f" Its ranker had {first['epochs']:g} epochs before that."
    show(result, json, lambda _: plain(text))
