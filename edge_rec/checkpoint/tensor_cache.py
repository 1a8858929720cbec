"""Results that the variants of a sweep share, kept on disk so that each is computed once."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from edge_rec.checkpoint.resume import replace_tensors
from edge_rec.core.reading import digest

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]

_LEAST_FREE_BYTES = 5 * 10**9
"""The room that is left for the checkpoints and GGUF files, which matter more."""


@dataclass(frozen=True)
class TensorCache:
    """Without a folder, it keeps nothing."""

    folder: Path | None = None
    key: str = ""

    def of(self, *inputs: object) -> "TensorCache":
        """Return a cache for results that depend on these inputs too."""
        return TensorCache(self.folder, digest([self.key, inputs]))

    def get(self, compute: Callable[[], Tensors]) -> Tensors:
        """Return the result. One that was kept comes back on the CPU."""
        if self.folder is None:
            return compute()
        if (path := self.folder / f"{self.key}.safetensors").exists():
            return {name: tensor.clone() for name, tensor in load_file(path).items()}
        # Laid out as they would be read back, so that the kernels round alike either way.
        tensors = {name: tensor.contiguous() for name, tensor in compute().items()}
        size = sum(tensor.nbytes for tensor in tensors.values())
        if shutil.disk_usage(self.folder).free > min(100 * size, size + _LEAST_FREE_BYTES):
            replace_tensors(tensors, path)
        else:
            log.warning("The disk is nearly full, so variants repeat work that they could share.")
        return tensors
