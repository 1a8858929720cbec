"""The Gram matrix of each layer's inputs, for calibrated rounding, worked out block by block."""

import torch

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.tensor_cache import TensorCache, Tensors
from edge_rec.compression.calibration import FIRST_OF_GROUP, Activations
from edge_rec.conversion.quantize.rounding import Gram
from edge_rec.distill.examples import Example


class LayerInputs:
    """The blocks must be asked about in their order."""

    @torch.no_grad()
    def __init__(
        self, checkpoint: Checkpoint, samples: list[Example], tensor_cache: TensorCache
    ) -> None:
        self._checkpoint, self._stream = checkpoint, Activations(samples, checkpoint)
        self._tensor_cache = tensor_cache.of(
            checkpoint.digest, [sample.tokens for sample in samples]
        )
        self._block = -1
        self._grams: Tensors = {}

    @torch.no_grad()
    def gram(self, name: str) -> Gram:
        """Return the Gram matrix of a layer's inputs, by the matrix's name in the checkpoint."""
        index, _, rest = name.removeprefix("model.layers.").partition(".")
        layer, _, part = rest.rpartition(".")
        while self._block < int(index):
            self._block, self._grams = self._block + 1, {}
            block = self._checkpoint.block(self._block)
            cache = self._tensor_cache.of(self._block)
            self._grams = self._stream.advance_for_grams(block, FIRST_OF_GROUP.values(), cache)
        gram = self._grams[FIRST_OF_GROUP[layer]]
        if part == "left":
            right = self._checkpoint.weights[f"{name.removesuffix('left')}right"].to(gram)
            gram = right @ gram @ right.T
        return gram.cpu().numpy()
