"""`compress`: a dense checkpoint in, a factored one out, one block in memory at a time."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from edge_rec.checkpoint.card import Card, new_checkpoint
from edge_rec.checkpoint.checkpoint import EMBEDDING, Checkpoint
from edge_rec.checkpoint.prompting import prompter_for
from edge_rec.checkpoint.resume import Resume, save_tensors
from edge_rec.compress.blocks import factor_block
from edge_rec.compress.calibration import Activations, calibration_samples
from edge_rec.compress.options import Compression
from edge_rec.compress.ranks import Shapes, choose_ranks, parameters
from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.core.families import LINEARS
from edge_rec.core.machine import default_threads
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.items import fingerprint
from edge_rec.prompts.spec import SpecRequest

log = logging.getLogger(__name__)


@torch.no_grad()
def compress(
    checkpoint: Checkpoint,
    dataset: Dataset,
    out: Path,
    *,
    request: SpecRequest,
    options: Compression,
) -> dict[str, Any]:
    if checkpoint.card.ranks:
        raise UserError(f"{checkpoint.name} is already factored. Compress the dense checkpoint.")
    if any(out.glob("model*.safetensors")):
        raise UserError(f"{out} holds a dense model, which would be lost. Name another folder.")
    torch.set_num_threads(default_threads())
    prompter = prompter_for(checkpoint, dataset, request)
    shapes = _linear_shapes(checkpoint)
    ranks = choose_ranks(shapes, options.keep, options.rank_multiple)

    samples = []
    if options.method != "svd":
        samples = calibration_samples(prompter, dataset, options.calibration, options.seed)
        _warn_if_few(samples, max(n for _, n in shapes.values()))

    before, after = sum(m * n for m, n in shapes.values()), parameters(shapes, ranks)
    compression = asdict(options) | {
        "calibration": len(samples),
        "calibration_tokens": sum(map(len, samples)),
        "kept": after / before,
        "layer_parameters": after,
        "dense_layer_parameters": before,
    }
    resume = Resume(out, [checkpoint.digest, samples, asdict(options)])
    with new_checkpoint(out) as folder:
        names = _factor_blocks(checkpoint, ranks, samples, options, resume)
        rest = [name for name in checkpoint.shapes if not name.startswith("model.layers.")]
        # Not model.safetensors: transformers would load that, with random weights for the layers.
        tensors = {name: checkpoint.weights.stored(name) for name in rest}
        save_tensors(tensors, folder / "factored-rest.safetensors")
        checkpoint.config.save_pretrained(folder)
        checkpoint.tokenizer.inner.save_pretrained(folder)
        provenance = checkpoint.provenance | {"compression": compression}
        catalog = fingerprint(dataset, prompter.spec)
        Card(prompter.spec, catalog, ranks, provenance, checkpoint.card.codes).write(folder)
        for name in names:
            (resume.folder / name).rename(folder / name)
    resume.clear()
    return {"checkpoint": str(out), "dataset": dataset.label, **compression}


def _linear_shapes(checkpoint: Checkpoint) -> Shapes:
    blocks = range(checkpoint.config.num_hidden_layers)
    names = [f"model.layers.{index}.{linear}" for index in blocks for linear in LINEARS]
    stored = {name: checkpoint.shapes[f"{name}.weight"] for name in names}
    return {name: (shape[0], shape[1]) for name, shape in stored.items()}


def _warn_if_few(samples: list[list[int]], widest: int) -> None:
    if (tokens := sum(map(len, samples))) < widest or len(samples) < 8:
        log.warning(
            "%d calibration sample(s) with %d tokens are too few for layers of %d inputs: the "
            "factors will fit these samples and little else. Raise --calibration.",
            *(len(samples), tokens, widest),
        )


def _factor_blocks(
    checkpoint: Checkpoint,
    ranks: dict[str, int],
    samples: list[list[int]],
    options: Compression,
    resume: Resume,
) -> list[str]:
    """Factor each block that is not done yet. Returns their files' names in the resume folder."""
    streams: dict[str, Activations] = {}
    if samples:
        streams["dense"] = Activations(samples, checkpoint.weights[EMBEDDING], checkpoint.rotary())
        if options.method == "od-llm":
            streams["compressed"] = streams["dense"].fork()
    names = [f"factored-{i:03}.safetensors" for i in range(checkpoint.config.num_hidden_layers)]
    done = _restore(resume, streams, names)
    with progress.task(f"Compressing by {options.method}", len(names) - done, "blocks") as update:
        for index in range(done, len(names)):
            prefix = f"model.layers.{index}."
            block, own = checkpoint.block(index), {name: ranks[prefix + name] for name in LINEARS}
            factor_block(block, own, streams.get("dense"), streams.get("compressed"))
            resume.keep_file(names[index], block.state_dict(prefix=prefix))
            del block
            resume.save(
                {
                    f"{n}/{i}": h
                    for n, stream in streams.items()
                    for i, h in enumerate(stream.hidden)
                },
                {"blocks": index + 1},
            )
            update(index + 1 - done, "")
    return names


def _restore(resume: Resume, streams: dict[str, Activations], names: list[str]) -> int:
    """Move the activations to where a stopped run had them. Returns the blocks it had done."""
    hidden, facts = resume.load() or ({}, {"blocks": 0})
    done: int = facts["blocks"]
    if not done or not all((resume.folder / name).exists() for name in names[:done]):
        return 0
    for name, stream in streams.items():
        stream.hidden = [hidden[f"{name}/{batch}"] for batch in range(len(stream.hidden))]
    log.info("Resuming after block %d of %d from %s.", done, len(names), resume.folder)
    return done
