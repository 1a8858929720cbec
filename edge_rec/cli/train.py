"""edge-rec train"""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from edge_rec.cli.options import Data, Index, Json, Minutes, Seed, with_spec_flags
from edge_rec.cli.terminal import plain, show
from edge_rec.core.errors import require_build_extra
from edge_rec.data.sources import load_dataset
from edge_rec.prompts.spec import SpecRequest


@with_spec_flags
def command(
    *,
    data: Data,
    out: Annotated[Path, Option(help="The checkpoint folder to write.")],
    recipe: Annotated[
        Path | None, Option(help="A TOML recipe.", show_default="the item format's own")
    ] = None,
    minutes: Minutes = None,
    request: SpecRequest,
    index: Index = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Train a small Llama recommender from scratch, on the CPU."""
    started = time.monotonic()
    require_build_extra("`train`")
    from edge_rec.train.recipe import Recipe

    chosen, dataset = Recipe.read(recipe) if recipe else None, load_dataset(data, index)
    from edge_rec.train.train import train

    result = train(
        dataset, out, request=request, recipe=chosen, minutes=minutes, seed=seed, started=started
    )
    text = (
        f"Wrote {out}: {result['parameters']:,} parameters, trained on {dataset.label} for "
        f"{result['epochs']:g} epochs. Kept epoch {result['chosen_epoch']:g}, where the "
        f"validation target's log-probability was {-result['validation_loss']:.3f}."
    )
    show(result, json, lambda _: plain(text))
