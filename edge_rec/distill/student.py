"""A model as distillation runs it: on some rows of its tables, with some weights learning."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.weights import EMBEDDING, HEAD
from edge_rec.distill.forward import autocast, multiplies_bfloat16
from edge_rec.prompts.prompter import Prompter

_UNUSED_ROWS = 1024
_VECTOR_RATE = 0.1
"""A norm's weights are near 1 and few, so they move by less of their size than a matrix's."""


def scored_rows(checkpoint: Checkpoint, prompter: Prompter, seed: int) -> Tensor:
    """Return the tokens that prompts and answers use, and a sample of the others.

    Two models that agree on all tokens also agree on a softmax over these, which costs far less.
    """
    every = np.arange(checkpoint.config.vocab_size)
    used = np.union1d(
        prompter.used_tokens, np.intersect1d(checkpoint.tokenizer.inner.all_special_ids, every)
    )
    others = np.random.default_rng(seed).permutation(np.setdiff1d(every, used))[:_UNUSED_ROWS]
    return torch.from_numpy(np.union1d(used, others)).long()


class Weight(nn.Module):
    """A tensor that learns. It is held in units of its own size, so one rate suits all."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.unit = (values.square().mean().sqrt().item() or 1.0) * (
            1 if values.ndim > 1 else _VECTOR_RATE
        )
        self.latent = nn.Parameter(values / self.unit)

    def forward(self) -> Tensor:
        return self.latent * self.unit


class _Outputs(nn.Module):
    def __init__(self, checkpoint: Checkpoint, bfloat16: bool) -> None:
        super().__init__()
        whole = checkpoint.without_weights()
        whole.model.embed_tokens.padding_idx = None
        self.model, self.lm_head, self._bfloat16 = whole.model, whole.lm_head, bfloat16

    def forward(self, tokens: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        # Attention is causal and the padding is on the right, so no attention mask is needed.
        device = tokens.device.type
        with autocast(device, self._bfloat16):
            states = self.model(tokens, use_cache=False).last_hidden_state[counted].float()
        with autocast(device, multiplies_bfloat16(device)):
            return states, self.lm_head(states)


class FunctionalModel(nn.Module):
    """Runs a checkpoint on some `rows` of its tables.

    `learner` returns the module that computes a tensor, or None if the tensor is frozen.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        rows: Tensor,
        learner: Callable[[str, Tensor], Weight | None],
        *,
        bfloat16: bool,
    ) -> None:
        super().__init__()
        self.rows, self._tied, self._frozen = rows, checkpoint.tied, dict[str, Tensor]()
        self.learning: dict[str, Weight] = {}
        for name in checkpoint.shapes:
            values = checkpoint.weights[name]
            values = (values[rows] if name in (EMBEDDING, HEAD) else values).to(checkpoint.device)
            if weight := learner(name, values):
                self.learning[name] = weight
            else:
                halved = bfloat16 and ".layers." in name and values.ndim > 1
                self._frozen[name] = values.bfloat16() if halved else values
        self.weights = nn.ModuleList(self.learning.values())
        outputs = _Outputs(checkpoint, bfloat16)
        self._run = lambda tensors, *inputs: functional_call(outputs, tensors, inputs)

    def forward(self, tokens: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last states (counted, width), and their logits over `rows`."""
        tensors = self._frozen | {name: weight() for name, weight in self.learning.items()}
        if self._tied:
            tensors[HEAD] = tensors[EMBEDDING]
        places = torch.searchsorted(self.rows, tokens.contiguous())
        return self._run(tensors, places.to(tensors[EMBEDDING].device), counted)
