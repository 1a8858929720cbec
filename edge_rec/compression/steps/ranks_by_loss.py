"""Gives ranks to the layers where a parameter saves the most loss on the items' tokens.

Each layer alone is truncated once, and the change is followed to the model's output. The loss at
other ranks is taken to be in proportion to the energy dropped. No gradient is needed, and one
block is in memory at a time.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.tensor_cache import TensorCache, Tensors
from edge_rec.compression.blocks import set_factors, weight_of
from edge_rec.compression.calibration import WHITENING_GRAMS, Activations
from edge_rec.compression.lowrank import dropped_energy, truncate
from edge_rec.compression.plan import CompressionJob, CompressionPlan, plan_by_losses
from edge_rec.compression.steps.truncate import decomposed
from edge_rec.core import progress
from edge_rec.core.families import LINEARS
from edge_rec.distill.examples import Example

_PROBED_SHARE = 0.4
_OPERATIONS = 1e13
"""Following all the changes may cost this much, which decides the number of samples."""
_MOST_LOGITS, _FEWEST_SAMPLES = 3e7, 4


def plan(job: CompressionJob, _: CompressionPlan) -> CompressionPlan:
    return plan_by_losses(job, lambda: job.scored_cache.of("losses").get(lambda: _losses(job)))


def _losses(job: CompressionJob) -> Tensors:
    """Return each layer's expected KL divergence from the dense model at rank 0, 1, 2 and on."""
    checkpoint, samples, tensor_cache = job.checkpoint, job.samples, job.tensor_cache
    blocks = checkpoint.config.num_hidden_layers
    dense = Activations(samples, checkpoint)
    intact = Activations(_affordable(checkpoint, samples), checkpoint)
    probes: dict[str, Activations] = {}
    shares: Tensors = {}
    with progress.task("Measuring each layer's effect", blocks, "blocks") as update:
        for index in range(blocks):
            block = checkpoint.block(index)
            for probe in probes.values():
                probe.advance(block)
            block_cache = tensor_cache.of(index)
            grams = dense.advance_for_grams(block, WHITENING_GRAMS.values(), block_cache)
            for name in LINEARS:
                full = f"model.layers.{index}.{name}"
                probes[full] = intact.fork()
                shares[full] = _probe(block, name, grams, probes[full], block_cache)
            intact.advance(block)
            update(index + 1, "")
    head = nn.Sequential(checkpoint.final_norm(), checkpoint.head())
    expected = intact.log_probabilities(head(intact.before_items()), job.answers)

    def divergence(probe: Activations) -> Tensor:
        found = probe.log_probabilities(head(probe.before_items()), job.answers)
        return functional.kl_div(found, expected, reduction="batchmean", log_target=True)

    return {name: shares[name] * max(divergence(p).item(), 1e-9) for name, p in probes.items()}


def _probe(
    block: nn.Module, name: str, grams: Tensors, probe: Activations, tensor_cache: TensorCache
) -> Tensor:
    """Take `probe` through the block with one layer truncated.

    Returns the energy dropped at each rank, as a share of what that truncation drops.
    """
    layer, weight = block.get_submodule(name), weight_of(block, name)
    found = decomposed(name, weight, grams, tensor_cache)
    rank = max(1, int(_PROBED_SHARE * weight.numel() / sum(weight.shape)))
    set_factors(block, name, *truncate(weight, found, rank))
    probe.advance(block)
    block.set_submodule(name, layer)
    dropped = dropped_energy(found["energy"])
    return dropped / dropped[rank].clamp(min=torch.finfo(torch.float32).tiny)


def _affordable(checkpoint: Checkpoint, samples: list[Example]) -> list[Example]:
    parameters = sum(torch.Size(shape).numel() for shape in checkpoint.shapes.values())
    probes = len(LINEARS) * checkpoint.config.num_hidden_layers
    tokens = _OPERATIONS / (probes * parameters)  # Two a parameter, through half of the model.
    tokens = min(tokens, _MOST_LOGITS / checkpoint.config.vocab_size)
    mean_length = sum(len(sample.tokens) for sample in samples) / len(samples)
    return samples[: max(_FEWEST_SAMPLES, int(tokens / mean_length))]
