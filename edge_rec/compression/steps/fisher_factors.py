"""Makes factors that are weighted by inputs and by gradients. See `kfac.py`.

The dropped energies of all layers estimate one loss, so ranks go where a parameter saves the most
of it. That is one threshold on σ²/(m + n). A layer that factors would not shrink stays dense.
"""

from safetensors import safe_open
from safetensors.torch import load_file

from edge_rec.checkpoint.tensor_cache import Tensors
from edge_rec.compression.backward import measure_blocks, measures_file, outputs_file
from edge_rec.compression.blocks import set_factors
from edge_rec.compression.kfac import Factors
from edge_rec.compression.lowrank import dropped_energy
from edge_rec.compression.plan import BlockJob, CompressionJob, CompressionPlan, plan_by_losses
from edge_rec.core.families import LINEARS


def plan(job: CompressionJob, _: CompressionPlan) -> CompressionPlan:
    return plan_by_losses(job, lambda: _losses(job))


def _losses(job: CompressionJob) -> Tensors:
    measure_blocks(job)
    losses = {}
    for index in range(job.checkpoint.config.num_hidden_layers):
        with safe_open(measures_file(job, index), "pt") as measures:
            for name in LINEARS:
                energy = measures.get_tensor(f"{name}/energy").double()
                losses[f"model.layers.{index}.{name}"] = dropped_energy(energy)
    return losses


def reduce_block(job: BlockJob) -> None:
    assert job.dense
    if job.whole.options.keep == 1:
        job.dense.advance(job.block)
        return
    measure_blocks(job.whole)  # A resumed run has its ranks, but a sweep's files may be gone.
    job.shared.update(load_file(measures_file(job.whole, job.index)))
    for name, rank in job.ranks.items():
        factors = Factors(*(job.shared.pop(f"{name}/{part}") for part in Factors._fields))
        set_factors(job.block, name, *factors.truncated(rank))
    job.dense.restore(load_file(outputs_file(job.whole, job.index)), "dense")
