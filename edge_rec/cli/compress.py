"""edge-rec compress"""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_rec.cli.options import Data, Index, Json
from edge_rec.cli.terminal import plain, show
from edge_rec.compress.options import CompressOptions
from edge_rec.core.errors import require_build_extra
from edge_rec.data.sources import load_dataset
from edge_rec.prompts.options import PromptOptions


def command(
    checkpoint: Annotated[
        str, Argument(metavar="CHECKPOINT", help="A folder, or a name on Hugging Face.")
    ],
    *,
    data: Data,
    out: Annotated[Path, Option(help="The checkpoint folder to write.")],
    options: CompressOptions,
    prompt: PromptOptions,
    index: Index = None,
    json: Json = False,
) -> None:
    """Replace each linear layer by two thin factors, or by a narrower dense one."""
    started = time.monotonic()
    require_build_extra("`compress`")
    dataset = load_dataset(data, index)
    from edge_rec.checkpoint.opening import open_checkpoint
    from edge_rec.compress.compress import compress

    opened = open_checkpoint(checkpoint)
    result = compress(opened, dataset, out, prompt=prompt, options=options, started=started)
    text = (
        f"Wrote {out}: {options.method} on {dataset.label} kept {result['kept']:.1%} of the "
        f"layers' parameters ({result['layer_parameters']:,} of "
        f"{result['dense_layer_parameters']:,})."
    )
    show(result, json, lambda _: plain(text))
