"""`convert`, from a checkpoint."""

import logging
from pathlib import Path
from typing import Any

from gguf import GGUFWriter

from edge_rec.checkpoint.checkpoint import Checkpoint, prompter_for, spec_for
from edge_rec.checkpoint.tensor_cache import TensorCache
from edge_rec.compress.calibration import calibration_samples
from edge_rec.convert.architecture import check_supported, plan_tensors, write_settings
from edge_rec.convert.contents import Contents
from edge_rec.convert.inputs import LayerInputs
from edge_rec.convert.options import ConvertOptions
from edge_rec.convert.vocabulary import write_vocabulary
from edge_rec.convert.writer import write_gguf
from edge_rec.core.cache_key import cache_key
from edge_rec.core.errors import UserError
from edge_rec.core.provenance import (
    having_seen,
)
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.encoding import share_joined_differently
from edge_rec.prompts.items import fingerprint
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.files.bundle import Bundle

log = logging.getLogger(__name__)


def convert_key(
    checkpoint: Checkpoint, dataset: Dataset, prompt: PromptOptions, options: ConvertOptions
) -> str:
    spec = spec_for(checkpoint, dataset, prompt)
    catalog = [dataset.label, fingerprint(dataset, spec), dict(dataset.titles)]
    inputs = [checkpoint.digest, dataset.sequences_digest, catalog]
    return cache_key(__name__, [options.model_dump(), spec.as_stored()], inputs)


def convert(
    checkpoint: Checkpoint,
    dataset: Dataset,
    out: Path,
    *,
    prompt: PromptOptions,
    options: ConvertOptions,
    tensor_cache: TensorCache = TensorCache(),
) -> dict[str, Any]:
    """Write a checkpoint with its prompt and its catalogue as one GGUF file."""
    if options.quant == "same":
        raise UserError("--quant same is for a GGUF file. For a checkpoint, name a type.")
    check_supported(checkpoint)
    dataset = dataset.with_texts(needed=False)  # For `recommend` to show, whatever the prompt.
    prompter = prompter_for(checkpoint, dataset, prompt)
    trained_here = "training" in checkpoint.provenance
    if not trained_here and (
        share := share_joined_differently(prompter, dataset, checkpoint.tokenizer)
    ):
        log.warning(
            "For %.0f%% of sample prompts, joining the pieces gives other tokens than tokenizing "
            "the whole text, which is what %s may have been trained on. `edge-rec prompt` "
            "shows the tokens used.",
            *(100 * share, checkpoint.name),
        )

    def settings(writer: GGUFWriter) -> None:
        write_settings(writer, checkpoint.config)
        write_vocabulary(writer, checkpoint)

    provenance, inputs = checkpoint.provenance, None
    if options.rounding != "nearest":
        samples = calibration_samples(prompter, dataset, options.calibration, options.seed)
        inputs = LayerInputs(checkpoint, samples, tensor_cache)
        provenance = having_seen(provenance, dataset.sequences_digest)
    bundle = Bundle(prompter, fingerprint(dataset, prompter.spec), provenance)
    tensors = plan_tensors(checkpoint, inputs)
    contents = Contents(checkpoint.family.architecture, settings, tensors, bundle)
    return write_gguf(contents, dataset, out, options)
