"""edge-rec compress"""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_rec.cli.options import Data, Index, Json, Teacher
from edge_rec.cli.terminal import plain, show
from edge_rec.compress.options import CompressOptions
from edge_rec.core.errors import UserError, require_build_extra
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
    teacher: Teacher = None,
    prompt: PromptOptions,
    index: Index = None,
    json: Json = False,
) -> None:
    """Make a model smaller: by SVD factors, narrower layers or fewer blocks."""
    started = time.monotonic()
    if teacher and not options.training_minutes:
        raise UserError("--teacher is for distillation, and this method has no --minutes of it.")
    require_build_extra("`compress`")
    dataset = load_dataset(data, index)
    from edge_rec.checkpoint.opening import open_checkpoint
    from edge_rec.compress.compress import compress

    opened = open_checkpoint(checkpoint)
    result = compress(
        opened,
        dataset,
        out,
        prompt=prompt,
        options=options,
        teacher=open_checkpoint(teacher) if teacher else None,
        started=started,
    )
    text = (
        f"Wrote {out}: {options.method} on {dataset.label} kept {result['kept']:.1%} of the "
        f"layers' parameters ({result['layer_parameters']:,} of "
        f"{result['dense_layer_parameters']:,})."
    )
    show(result, json, lambda _: plain(text))
