"""edge-rec compress"""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from edge_rec.cli.options import (
    CheckpointName,
    Data,
    Index,
    Json,
    Seed,
    minutes_flag,
    with_spec_flags,
)
from edge_rec.cli.terminal import plain, show
from edge_rec.compress.options import CompressOptions, Method
from edge_rec.core.errors import require_build_extra
from edge_rec.data.sources import load_dataset
from edge_rec.prompts.spec import PromptOptions


@with_spec_flags
def command(
    checkpoint: CheckpointName,
    *,
    data: Data,
    out: Annotated[Path, Option(help="The checkpoint folder to write.")],
    method: Annotated[
        Method, Option(help="How the layers are made smaller.")
    ] = CompressOptions.method,
    keep: Annotated[
        float, Option(help="The share of the layers' parameters that is kept.")
    ] = CompressOptions.keep,
    calibration: Annotated[
        int, Option(min=1, help="How many training histories to calibrate on.")
    ] = CompressOptions.calibration,
    rank_multiple: Annotated[
        int, Option(min=1, help="Ranks are multiples of this. 32 quantizes; 1 is the paper's.")
    ] = CompressOptions.rank_multiple,
    minutes: Annotated[
        float | None,
        minutes_flag("The time for distill (5 by default). Given to narrow, it distills that too."),
    ] = None,
    keep_tables: Annotated[
        float | None, Option(help="Factor the embedding and the head too, keeping this share.")
    ] = None,
    prompt: PromptOptions,
    index: Index = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Replace each linear layer by two thin factors, or by a narrower dense one."""
    started = time.monotonic()
    options = CompressOptions(method, keep, calibration, rank_multiple, seed, minutes, keep_tables)
    require_build_extra("`compress`")
    dataset = load_dataset(data, index)
    from edge_rec.checkpoint.opening import open_checkpoint
    from edge_rec.compress.compress import compress

    opened = open_checkpoint(checkpoint)
    result = compress(opened, dataset, out, prompt=prompt, options=options, started=started)
    text = (
        f"Wrote {out}: {method} on {dataset.label} kept {result['kept']:.1%} of the layers' "
        f"parameters ({result['layer_parameters']:,} of {result['dense_layer_parameters']:,})."
    )
    show(result, json, lambda _: plain(text))
