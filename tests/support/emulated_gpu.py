"""Runs edge-rec commands on an emulated GPU: python -m tests.support.emulated_gpu cuda|mps JSON

Its tensors compute on the CPU, but keep a GPU's rules. They cannot meet a CPU tensor, except as an
index or a scalar, and they cannot become numpy arrays. As `mps`, they cannot be float64. torch
cannot unregister a backend, so this runs in a process of its own.
"""

import json
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
KIND = sys.argv[1]
_setup_privateuseone_for_python_backend("emulated")
GPU = torch.device("emulated", 0)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
operations = 0


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if KIND == "mps" and values.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        made = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=GPU,
        )
        made.values_on_cpu = values
        return made

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "data":  # transformers resizes an embedding this way.
            self.values_on_cpu = value.values_on_cpu

    def tolist(self):
        return self.values_on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), named=None):
        return run(function, arguments, named or {})


def run(function, arguments, named):
    global operations
    tensors = [t for t in tree_leaves((arguments, named)) if isinstance(t, torch.Tensor)]
    asked, given = named.get("device"), any(isinstance(t, OnGpu) for t in tensors)
    to_gpu = asked.type == GPU.type if asked else given
    if not given and not to_gpu:
        return function(*arguments, **named)
    operations += 1
    if function.overloadpacket in INDEXING:
        assert isinstance(arguments[0], OnGpu), f"{function} indexes a CPU tensor from the GPU"
        tensors = [t for t in arguments[2:3] if isinstance(t, torch.Tensor)]
    if given and function is not aten.copy_.default:
        assert all(isinstance(t, OnGpu) or not t.ndim for t in tensors), f"{function} mixes devices"
    plain = tree_map(lambda t: t.values_on_cpu if isinstance(t, OnGpu) else t, (arguments, named))
    result = function(*plain[0], **plain[1] | ({"device": torch.device("cpu")} if asked else {}))
    if function is aten.copy_.default:
        return arguments[0]
    if not to_gpu:
        return result
    result = tree_map(lambda t: OnGpu(t) if isinstance(t, torch.Tensor) else t, result)
    if function._schema.is_mutable and not function._schema.returns:
        return None
    return return_and_correct_aliasing(function, arguments, named, result) if given else result


class Emulation(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        return run(function, arguments, named or {})


@torch.library.impl("aten::empty_strided", "privateuseone")
def empty_strided(size, stride, *, dtype=None, **_):
    return OnGpu(torch.empty_strided(size, stride, dtype=dtype))


@torch.library.impl("aten::_copy_from", "privateuseone")
def copy_from(source, target, *_):
    target.values_on_cpu.copy_(source)
    return target


def main():
    from edge_rec.checkpoint import device

    device.torch_device = lambda name: torch.device("cpu") if name == "cpu" else GPU
    if KIND == "cuda":
        device.float64_device = lambda on: on
    from edge_rec import api
    from edge_rec.runtime.search import fitting

    fitting._VALIDATION_USERS = 16  # As in conftest.py.

    torch.__future__.set_swap_module_params_on_conversion(True)
    for command, arguments, options in json.loads(sys.argv[2]):
        before = operations
        with Emulation():
            getattr(api, command)(*arguments, **options, device="mps")
        assert operations > before + 100, f"{command} {options} did not use the device"


main()
