"""Counts the operations, memory and disk of writing a checkpoint as a GGUF file."""

import re

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.estimate import Estimate
from edge_rec.compression.estimate import ModelSize
from edge_rec.conversion.options import ConvertOptions
from edge_rec.distill.examples import Example

_OPERATIONS_TO_ROUND = 600
"""Reading, rounding and writing a weight takes as long as this many operations of a matmul."""
_OPERATIONS_OF_GPTQ = 1
"""For each weight and each input of the widest layer."""


def conversion_estimate(
    checkpoint: Checkpoint, samples: list[Example], options: ConvertOptions
) -> Estimate:
    size = ModelSize.of(checkpoint, samples)
    bits = int(re.findall(r"\d+", options.quant)[0]) + 0.5
    memory = size.memory(grams=True) if samples else 10 * size.tables
    if options.training_minutes:
        memory = size.distillation_memory(1)
    gptq = _OPERATIONS_OF_GPTQ * size.widest_gram**0.5 * (options.rounding == "gptq")
    return Estimate(
        _OPERATIONS_TO_ROUND * checkpoint.parameters + 2 * (size.layers + size.grams) * size.tokens,
        gptq * size.layers,
        memory,
        size.layers * bits / 8 + size.tables * max(bits, 8.5) / 8,
        60 * (options.training_minutes or 0),
    )
