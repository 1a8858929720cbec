"""Reading token trees with a checkpoint, a block in memory at a time, to fit catalogue scoring."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from edge_rec.core import progress
from edge_rec.core.machine import default_threads
from edge_rec.runtime.engines.base import START, Scores
from edge_rec.runtime.search.fitting import TITLE, TokenTree


class BlockwiseModel(Protocol):
    """A model whose parts are loaded one at a time, as those of a `Checkpoint` are."""

    @property
    def device(self) -> torch.device: ...
    @property
    def config(self) -> Any: ...
    def embedding(self) -> nn.Module: ...
    def rotary(self) -> Any: ...
    def block(self, index: int) -> nn.Module: ...
    def final_norm(self) -> nn.Module: ...
    def head(self) -> nn.Module: ...


@torch.no_grad()
def read_trees(checkpoint: BlockwiseModel, trees: list[TokenTree]) -> Iterator[Scores]:
    torch.set_num_threads(default_threads())
    device = checkpoint.device
    embedding, rotary = checkpoint.embedding(), checkpoint.rotary()
    hidden = [embedding(torch.tensor([tree.tokens]).to(device)) for tree in trees]
    masks = [_ancestors(tree.parents).to(device) for tree in trees]
    del embedding
    blocks = checkpoint.config.num_hidden_layers
    with progress.task(TITLE, blocks, "blocks") as update:
        for index in range(blocks):
            block = checkpoint.block(index)
            for n, mask in enumerate(masks):
                positions = rotary(hidden[n], mask.sum(1)[None] - 1)
                hidden[n] = block(
                    hidden[n], attention_mask=mask[None, None], position_embeddings=positions
                )
                update(index + (n + 1) / len(masks), "")
    norm, head = checkpoint.final_norm(), checkpoint.head()
    for tree, states in zip(trees, hidden, strict=True):
        asking = torch.from_numpy(tree.counts > 0)
        rows = torch.arange(int(asking.sum())).repeat_interleave(torch.tensor(tree.counts)[asking])
        logits = head(norm(states[0, asking]))
        yield logits[rows, torch.from_numpy(tree.wanted).long()].cpu().double().numpy()


def _ancestors(parents: list[int]) -> Tensor:
    """Return the attention mask in which each token sees itself and its ancestors."""
    sees = torch.eye(len(parents), dtype=torch.bool).numpy()
    for node, parent in enumerate(parents):
        if parent != START:
            sees[node] |= sees[parent]
    return torch.from_numpy(sees)
