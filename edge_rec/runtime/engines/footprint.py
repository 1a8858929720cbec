"""How much memory serving a file takes at the least, told without loading it."""

from edge_rec.runtime.engines import engine_for
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.options import ServingOptions

_PYTHON_AND_NUMPY = 40 * 10**6
_SHORT_PROMPT = 64


def least_memory(file: GgufFile, serving: ServingOptions) -> int:
    """Return the weights that every request reads, and the cache of a short one."""
    tensors = file.tensors
    looked_up = tensors.get("token_embd.weight") if "output.weight" in tensors else None
    unread = looked_up.size if looked_up else 0
    if serving.scoring == "catalogue" and engine_for(file, serving) == "ggml":
        tables = ("token_embd.weight", "output.weight")  # It reads few rows of either.
        unread = sum(tensor.size for name, tensor in tensors.items() if name in tables)
    keys = (t for name, t in tensors.items() if name.endswith(("attn_k.weight", "attn_k.left")))
    each_token = 2 * 2 * sum(tensor.shape[0] for tensor in keys)  # Keys and values, at f16.
    cache = each_token * (_SHORT_PROMPT + serving.beams) * serving.batch
    weights = 0 if serving.gpu_layers else file.weight_bytes - unread
    return _PYTHON_AND_NUMPY + weights + cache
