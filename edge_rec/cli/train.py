from pathlib import Path
from typing import Annotated

from typer import Option

from edge_rec.cli.options import Data, Index, Json
from edge_rec.cli.terminal import plain, show
from edge_rec.prompts.options import PromptOptions
from edge_rec.training.options import TrainOptions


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
    from edge_rec import api

    result = api.train(data, out, index=index, **options.keywords, **prompt.keywords)
    censored = "censored " * ("at_forks" in result)
    text = (
        f"Wrote {out}: {result['parameters']:,} parameters, trained on {result['dataset']} for "
        f"{result['epochs']:g} epochs. "
    ) + (
        "It has learned the held-out items too, so it is for shipping, and `eval` refuses them."
        if options.all_data
        else f"Kept epoch {result['chosen_epoch']:g}, where the validation target's "
        f"{censored}log-probability was {-result['validation_loss']:.3f}."
    )
    if first := result["ranker"]:
        text += f" Its ranker had {first['epochs']:g} epochs before that."
    show(result, json, lambda _: plain(text))
