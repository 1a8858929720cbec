"""Counts the operations, memory and disk of compressing a model, from its shape alone."""

import math
from typing import NamedTuple

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.estimate import Estimate
from edge_rec.compression.backward import ROWS_AT_ONCE
from edge_rec.compression.batches import BATCH_TOKENS
from edge_rec.compression.grams import BAND
from edge_rec.compression.options import CompressOptions
from edge_rec.distill.examples import Example
from edge_rec.distill.forward import learns_in_bfloat16

_BYTES_A_LOGIT = 40
_GRAMS_HELD = 4
"""A closed form holds about this many float64 matrices of the widest input."""
_BYTES_TO_DISTILL = 20
"""A weight that learns also has a gradient, two moments and the copy of its best value."""
_TIME_IN_BFLOAT16 = 0.5
"""The passes of a method that takes its gradients in bfloat16 need this share of the time."""


class ModelSize(NamedTuple):
    """Counts of numbers, for a checkpoint and its calibration samples."""

    layers: int
    block: float
    tables: int
    grams: int
    """The entries that are summed in the Gram matrices of all blocks' inputs."""
    widest_gram: int
    tokens: int
    """The tokens that are computed. A batch reads its samples' shared opening once."""
    states: int
    """The hidden states of all the samples, at one block."""
    activations: int
    """The numbers that one batch keeps in one block."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, samples: list[Example]) -> "ModelSize":
        config, layers = checkpoint.config, checkpoint.layer_parameters
        width, wide, blocks = config.hidden_size, config.intermediate_size, config.num_hidden_layers
        tokens = sum(len(sample.tokens) for sample in samples)
        columns = zip(*(sample.tokens for sample in samples), strict=False)
        opening = sum(len(set(column)) == 1 for column in columns)
        tokens -= opening * max(len(samples) - math.ceil(tokens / BATCH_TOKENS), 0)
        return cls(
            layers,
            layers / blocks,
            checkpoint.parameters - layers,
            blocks * (3 * _summed_entries(width) + _summed_entries(wide)),
            max(width, wide) ** 2,
            tokens,
            tokens * width,
            BATCH_TOKENS * (10 * width + 4 * wide),
        )

    def memory(self, *, grams: bool) -> float:
        """Return the bytes of a pass over one block at a time."""
        algebra = 8 * _GRAMS_HELD * self.widest_gram if grams else 4 * 2 * self.activations
        return 4 * 3 * self.states + max(6 * self.tables, 4 * 3 * self.block + algebra)

    def distillation_memory(self, kept: float) -> float:
        return (4 + _BYTES_TO_DISTILL * kept) * self.layers + 4 * self.tables


def _summed_entries(inputs: int) -> int:
    """Only a Gram matrix's upper half is summed, in bands of rows."""
    return inputs * min(inputs, (inputs + BAND) // 2)


def compression_estimate(
    checkpoint: Checkpoint, samples: list[Example], options: CompressOptions
) -> Estimate:
    size, method, config = ModelSize.of(checkpoint, samples), options.traits, checkpoint.config
    passes = sum(step.passes for step in method.steps) + bool(options.keep_tables)
    training, each_pass = math.inf, 2.0 * size.layers * size.tokens
    if method.refines and learns_in_bfloat16(checkpoint):
        each_pass *= _TIME_IN_BFLOAT16
    if method.refines and options.minutes:  # It has the time that is left, for twice the epochs.
        passes -= (refining := method.steps[-1].passes - 1)
        training = 2 * refining * each_pass
    gram_sets = sum(step.gram_sets for step in method.steps)
    decompositions = sum(step.decompositions for step in method.steps) * config.hidden_size
    kept = options.keep * size.layers
    memory, disk = size.memory(grams=gram_sets > 0), 4 * kept + 4 * size.tables + 8 * size.states
    if method.refines:
        memory += _BYTES_A_LOGIT * ROWS_AT_ONCE * config.vocab_size
        memory += _BYTES_TO_DISTILL * options.keep * size.block
        disk += 4 * size.layers + 4 * size.states * config.num_hidden_layers
    if options.distills:
        memory = max(memory, size.distillation_memory(options.keep))
        disk += _BYTES_TO_DISTILL * kept
    return Estimate(
        each_pass * passes + 2.0 * size.grams * size.tokens * gram_sets,
        decompositions * size.layers,
        memory,
        disk,
        60 * (options.training_minutes or 0),
        training,
    )
