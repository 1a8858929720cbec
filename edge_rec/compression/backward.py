"""One forward and one backward pass over the calibration samples, with one block in memory.

The forward pass writes each block's outputs to disk. The backward pass runs each block again, from
the last to the first, and leaves a file for each. A stopped run carries on from those files.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from edge_rec.checkpoint.device import as_float64
from edge_rec.checkpoint.resume import replace_tensors
from edge_rec.checkpoint.tensor_cache import Tensors
from edge_rec.compression.blocks import block_outputs
from edge_rec.compression.calibration import Activations
from edge_rec.compression.grams import GramSum
from edge_rec.compression.kfac import LayerStatistics
from edge_rec.compression.plan import CompressionJob
from edge_rec.core import progress
from edge_rec.core.families import LINEAR_GROUPS, LINEARS
from edge_rec.distill.answers import BatchScorer
from edge_rec.distill.examples import IGNORED, as_tensors
from edge_rec.distill.forward import autocast, learns_in_bfloat16
from edge_rec.distill.student import scored_rows

ROWS_AT_ONCE = 128
"""The positions whose logits are in memory together."""
_SKIPPED_SHARE = 0.15
"""The smallest gradients pass a block by its residual stream alone. For titles, they are nearly
half of the rows, and have 3% of the squared norm."""
_DECOMPOSING_SHARE = 0.15
"""The factors take about this share of a block's time in the backward pass."""


def outputs_file(job: CompressionJob, index: int) -> Path:
    """Return the file of a block's outputs in the dense model, as `Activations.stored("dense")`."""
    return job.work_file(f"outputs {index}")


def measures_file(job: CompressionJob, index: int) -> Path:
    """Return the file of a block's `Factors`, and of how much each error at its output matters."""
    return job.work_file(f"measures {index}")


def measure_blocks(job: CompressionJob) -> None:
    """Save each block's outputs and its measures, skipping the blocks that are already saved."""
    checkpoint, blocks = job.checkpoint, job.checkpoint.config.num_hidden_layers
    if measures_file(job, 0).exists():
        return
    start = Activations(job.samples, checkpoint, whole=False)
    stream, gradients = start.fork(), start.fork()

    def after(index: int) -> None:
        stream.restore(
            load_file(outputs_file(job, index)) if index >= 0 else start.stored("dense"), "dense"
        )

    done = next((n for n in range(blocks) if not outputs_file(job, n).exists()), blocks)
    after(done - 1)
    with progress.task("Forward pass", blocks - done, "blocks", each_pass=1) as update:
        for index in range(done, blocks):
            stream.advance(checkpoint.block(index))
            replace_tensors(stream.stored("dense"), outputs_file(job, index))
            update(index + 1 - done, "")

    left = next((n for n in range(blocks) if measures_file(job, n).exists()), blocks)
    if left == blocks:
        gradients.hidden = _last_gradients(job, stream)
    else:
        gradients.restore(load_file(job.work_file(f"gradients {left}")), "gradient")
    bfloat16 = learns_in_bfloat16(checkpoint)
    with progress.task("Backward pass", left, "blocks", each_pass=1) as update:
        for index in reversed(range(left)):
            after(index - 1)
            for gradient, states in zip(gradients.hidden, stream.hidden, strict=True):
                # At a state of zeros, such as a padding row's, a norm's gradient hides all others.
                gradient *= states.any(dim=1, keepdim=True)
            measures = _output_weights(stream, gradients.hidden)
            measures |= _pass_back(checkpoint.block(index), stream, gradients.hidden, bfloat16)
            replace_tensors(gradients.stored("gradient"), job.work_file(f"gradients {index}"))
            replace_tensors(measures, measures_file(job, index))
            job.work_file(f"gradients {index + 1}").unlink(missing_ok=True)
            update(left - index, "")


@torch.enable_grad()
def _last_gradients(job: CompressionJob, stream: Activations) -> list[Tensor]:
    """Return gradients at the last block's output whose Gram matrix is the Fisher matrix.

    The gradient of log p(an item drawn from p) would do. Σ ±√p·log p, with random signs, has the
    same Gram matrix on average, and less noise.
    """
    tokens = scored_rows(job.checkpoint, job.answers.prompter, 0)
    norm = job.checkpoint.final_norm()
    head = job.checkpoint.head().get_parameter("weight").detach()[tokens]
    generator, scorer, found = torch.Generator().manual_seed(0), BatchScorer(job.answers), []
    with progress.task("Scoring the samples", len(stream.hidden), "batches") as update:
        for hidden, batch in zip(stream.hidden, stream.batches, strict=True):
            found.append(torch.zeros_like(hidden))
            counted = as_tensors(batch.samples)[1] != IGNORED
            for part in torch.arange(len(batch.scored)).split(ROWS_AT_ONCE):
                states = hidden[batch.scored[part]].requires_grad_()
                score = scorer.for_batch(batch.samples, counted, tokens.numpy(), part)
                log_p = as_float64(score(norm(states) @ head.T)).log_softmax(1)
                signs = torch.randint(2, log_p.shape, generator=generator).to(log_p) * 2 - 1
                [gradient] = torch.autograd.grad(log_p, states, signs * (log_p.detach() / 2).exp())
                found[-1].index_add_(0, batch.scored[part], gradient)
            update(len(found), "")
    return found


def _output_weights(stream: Activations, gradients: list[Tensor]) -> Tensors:
    """Return the Gram matrix of the gradients at a block's output, and each row's summed norms."""
    sums, norms = GramSum(gradients[0].shape[1], gradients[0]), dict[str, Tensor]()
    for n, batch in enumerate(stream.batches):
        sums.add(gradients[n])
        norms[f"norms/{n}"] = gradients[n].norm(dim=1) * batch.counts.sqrt()
    return norms | {"output gram": sums.total().float() / stream.tokens}


def _largest_rows(norms: Tensor) -> Tensor:
    """Return the rows without the smallest, whose norms add up to `_SKIPPED_SHARE` of all."""
    ordered, rows = norms.sort(stable=True)
    return rows[ordered.cumsum(0) >= _SKIPPED_SHARE * ordered.sum()]


def _pass_back(
    block: nn.Module, stream: Activations, gradients: list[Tensor], bfloat16: bool
) -> Tensors:
    """Move `gradients` from the block's output to its input, and return its layers' factors."""
    layers: dict[str, Any] = {name: block.get_submodule(name) for name in LINEARS}
    sums = {name: LayerStatistics(block.get_parameter(f"{name}.weight")) for name in LINEARS}
    tall = [name for name in sums if sums[name].is_tall]
    inputs, outputs = dict[str, Tensor](), dict[str, Tensor]()

    def note(name: str, _: nn.Module, given: tuple[Tensor], output: Tensor) -> None:
        inputs[name], outputs[name] = given[0], output

    block.requires_grad_(False)
    for name, layer in layers.items():
        # A view of its own gives each layer its own share of the gradient at a shared input.
        layer.register_forward_pre_hook(lambda _, given: given[0].view_as(given[0]))
        layer.register_forward_hook(partial(note, name))
    for n, batch in enumerate(stream.batches):
        rows = _largest_rows(gradients[n].norm(dim=1) * batch.counts.sqrt())
        with torch.enable_grad():
            states = stream.hidden[n].detach().requires_grad_()
            with autocast(states.device.type, bfloat16):
                result = block_outputs(block, states, batch, rows)
            wanted = [states, *(outputs[name] for name in layers), *(inputs[name] for name in tall)]
            at_states, *found = torch.autograd.grad(result, wanted, gradients[n][rows])
        gradients[n] = at_states + gradients[n].index_fill(0, rows, 0)
        found = [gradient.flatten(0, -2) for gradient in found]
        at_inputs = dict(zip(tall, found[len(layers) :], strict=True))
        for (name, layer), at_output in zip(layers.items(), found, strict=False):
            x, y = inputs[name].flatten(0, -2), outputs[name].flatten(0, -2)
            y = y if layer.bias is None else y - layer.bias
            counts = batch.counts if name in LINEAR_GROUPS[0] else batch.counts[rows]
            sums[name].add(x, y, at_inputs.get(name), at_output, counts)
        progress.advance((1 - _DECOMPOSING_SHARE) / len(stream.batches))
    measures: Tensors = {}
    for name, layer_sums in sums.items():
        parts = layer_sums.factors(stream.tokens)._asdict().items()
        measures |= {f"{name}/{part}": values.float() for part, values in parts}
        progress.advance(_DECOMPOSING_SHARE / len(sums))
    return measures
