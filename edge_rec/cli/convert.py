"""edge-rec convert"""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_rec.cli.options import Data, Index, Json, Teacher
from edge_rec.cli.terminal import plain, show
from edge_rec.convert.options import ConvertOptions
from edge_rec.core.errors import UserError, require_build_extra
from edge_rec.core.text import amount_of_bytes
from edge_rec.data.sources import load_dataset
from edge_rec.prompts.options import PromptOptions


def command(
    checkpoint: Annotated[
        str,
        Argument(metavar="CHECKPOINT", help="A folder, a name on Hugging Face, or a GGUF file."),
    ],
    *,
    data: Data,
    out: Annotated[Path, Option(help="The GGUF file to write.")],
    options: ConvertOptions,
    teacher: Teacher = None,
    prompt: PromptOptions,
    index: Index = None,
    json: Json = False,
) -> None:
    """Write a checkpoint, its prompt and its catalogue as one GGUF file."""
    from edge_rec.runtime.files.gguf_file import is_gguf

    started = time.monotonic()
    if teacher and options.rounding != "learned":
        raise UserError("--teacher is for --rounding learned.")
    dataset, source = load_dataset(data, index), Path(checkpoint)
    if is_gguf(source):
        from edge_rec.convert.requantize import requantize

        result = requantize(source, dataset, out, prompt=prompt, options=options)
    else:
        require_build_extra("Converting a checkpoint")
        from edge_rec.checkpoint.opening import open_checkpoint
        from edge_rec.convert.convert import convert

        result = convert(
            open_checkpoint(checkpoint),
            dataset,
            out,
            prompt=prompt,
            options=options,
            teacher=open_checkpoint(teacher) if teacher else None,
            started=started,
        )
    types = ", ".join(f"{count} {kind}" for kind, count in result["tensor_types"].items())
    text = (
        f"Wrote {out} for {dataset.label}: {amount_of_bytes(result['file_bytes'])}, "
        f"{result['bits_per_weight']:.2f} bits per weight (tensors: {types})."
    )
    if options.merge:
        text += " Merged, it saves nothing: it is as large and as slow as the dense model."
    show(result, json, lambda _: plain(text))
