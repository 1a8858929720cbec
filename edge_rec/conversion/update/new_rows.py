"""Make the head's row for an atomic item that the model never saw."""

import numpy as np

from edge_rec.conversion.quantize.rounding import Matrix, read_values
from edge_rec.runtime.files.gguf_file import GgufFile

_MOST_STRETCH = 0.35
"""At an exposure of 1, how much further from their mean a new row lies than the old ones do."""


def head_rows(file: GgufFile, old: Matrix, means: Matrix, exposure: float) -> Matrix:
    """Return the new rows, from the old items' rows and each new item's mean of its neighbours'.

    That mean gives only a direction. Its length says how alike the neighbours are, and not how
    good the item is, so all new rows get one length.
    """
    factored = "output.right" in file.tensors
    basis = (
        read_values(file, "output.right") if factored else np.eye(old.shape[1], dtype=np.float32)
    )
    middle = old.mean(0)
    spread, made = (old - middle) @ basis, (means - middle) @ basis

    # The small model of release 0.1 lowers seen items by their marks, which are the entries whose
    # sign its last norm flips. With its neighbours' marks, an item would be lowered for just the
    # users who have those. So it gets a random one, as they did.
    marks = (read_values(file, "output_norm.weight").ravel() < 0) & (
        "output.weight" not in file.tensors
    )
    made[:, marks] = 0
    length = (1 + _MOST_STRETCH * exposure) * np.linalg.norm(spread, axis=1).mean()
    made *= length / np.linalg.norm(made, axis=1, keepdims=True).clip(1e-12)
    own = np.random.default_rng(len(old)).normal(size=(len(made), marks.sum()))
    made[:, marks] = spread[:, marks].std(0) * own
    return middle + made @ np.linalg.pinv(basis)
