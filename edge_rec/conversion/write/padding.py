"""Tables whose rows do not fill their type's blocks: zeros are added, where no engine sees them."""

from dataclasses import replace

import numpy as np

from edge_rec.conversion.options import ConvertOptions
from edge_rec.conversion.quantize.ggml_types import GgmlType
from edge_rec.conversion.quantize.levels import LEVELS
from edge_rec.conversion.quantize.mixes import TABLES
from edge_rec.conversion.write.contents import Contents, LazyTensor


def padded(contents: Contents, options: ConvertOptions) -> Contents:
    """Pad the tables for q2_0. A dense one becomes factored, with identities as small factors."""
    tensors = {tensor.name: tensor for tensor in contents.tensors}
    length = tensors[TABLES[0]].shape[1]
    if options.table_quant != "q2_0" or not (zeros := -length % LEVELS[GgmlType.Q2_0].block):
        return contents

    def grown(tensor: LazyTensor, rows: int, columns: int) -> LazyTensor:
        shape = tensor.shape[0] + rows, tensor.shape[1] + columns
        widths = (0, rows), (0, columns)
        return replace(tensor, shape=shape, load=lambda: np.pad(tensor.load(), widths))

    for name, added in (("token_embd.left", (0, zeros)), ("output.right", (zeros, 0))):
        identity = LazyTensor(name, (length, length), lambda: np.eye(length, dtype=np.float32))
        factor = tensors.get(name, identity)
        tensors[name] = grown(factor, *added)
    tensors |= {name: grown(tensors[name], 0, zeros) for name in TABLES if name in tensors}
    return replace(contents, tensors=[*tensors.values()])
