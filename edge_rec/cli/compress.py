from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_rec.cli.options import Data, Index, Json, Teacher, TorchDevice
from edge_rec.cli.terminal import plain, show
from edge_rec.compression.options import CompressOptions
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
    device: TorchDevice = "cpu",
    prompt: PromptOptions,
    index: Index = None,
    json: Json = False,
) -> None:
    """Make a model smaller: by SVD factors, narrower layers or fewer blocks."""
    from edge_rec import api

    flags = options.keywords | prompt.keywords
    result = api.compress(
        checkpoint, data, out, teacher=teacher, index=index, device=device, **flags
    )
    text = (
        f"Wrote {out}: {options.method} on {result['dataset']} kept {result['kept']:.1%} of the "
        f"layers' parameters ({result['layer_parameters']:,} of "
        f"{result['dense_layer_parameters']:,})."
    )
    show(result, json, lambda _: plain(text))
