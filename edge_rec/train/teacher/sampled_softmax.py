"""A Llama with one token an item, whose tied table is computed, and scored on a sample of rows."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaModel

from edge_rec.prompts.prompter import Prompter
from edge_rec.train.examples import IGNORED, Example, as_tensors

_NEGATIVES = 1536
"""How many tokens a step scores besides those of its batch, however large the catalogue is."""


@dataclass(frozen=True)
class Batch:
    """Tokens and labels are places in `ids`. Rows are the positions with an answer to learn."""

    ids: Tensor
    offsets: Tensor
    """To add to each id's logit, so that a softmax over the sample stands for the whole one."""
    tokens: Tensor
    labels: Tensor
    counted: Tensor
    item_labels: Tensor
    seen: Tensor
    """For each row, the items of its history, filled up with the token that starts a prompt."""


class SampledSoftmax(nn.Module):
    """A module, so that it follows its model to a device."""

    item_tokens: Tensor
    is_item: Tensor
    shares: Tensor

    def __init__(self, prompter: Prompter, size: int) -> None:
        super().__init__()
        paths = prompter.catalog.paths
        tokens = torch.from_numpy(paths.tokens[paths.starts[:-1]]).long()
        counts = torch.zeros(size)
        counts[tokens] = torch.from_numpy(prompter.catalog.popularity).float()
        self.register_buffer("item_tokens", tokens, persistent=False)
        self.register_buffer("is_item", torch.isin(torch.arange(size), tokens), persistent=False)
        self.register_buffer("shares", counts / counts.sum(), persistent=False)

    def batch(
        self, examples: list[Example], rng: np.random.Generator | None, also: Tensor | None = None
    ) -> Batch:
        """Without `rng`, every token is scored.

        `also` are more tokens to score, for a teacher's answers. A label that came by chance stands
        for the items like it that did not, but in a teacher's sample only the drawn items do.
        """
        size, device = len(self.shares), self.shares.device
        tokens, labels = as_tensors(examples, device)
        items = self.is_item[tokens]
        counted, labels = (labels != IGNORED) & (items.cumsum(1) > 0), labels.clamp(min=0)
        chance = min(_NEGATIVES / size, 1) if rng else 1
        picked = torch.from_numpy(rng.random(size) < chance if rng else np.ones(size, bool))
        picked = picked.to(device)
        absent = torch.ones(size, device=device)
        absent[tokens], absent[labels] = 0, 0
        if also is not None:
            absent[also] = 0
        picked |= absent == 0
        ids, place = picked.nonzero()[:, 0], picked.cumsum(0) - 1
        if also is None:
            absent = torch.exp(-self.shares * (items.sum() + len(tokens)))
        left_out = (1 - chance) * absent[ids] * self.is_item[ids]

        example, position = counted.nonzero(as_tuple=True)
        earlier = torch.arange(tokens.shape[1], device=device) <= position[:, None]
        seen = torch.where(earlier & items[example], tokens[example], tokens[example, :1])
        item_labels = self.is_item[labels] & counted
        offsets = -torch.log1p(-left_out)
        return Batch(ids, offsets, place[tokens], place[labels], counted, item_labels, place[seen])


class ItemModel(nn.Module):
    def __init__(self, config: LlamaConfig, width: int, softmax: SampledSoftmax) -> None:
        """The blocks are those of `config`, with as many of its heads as `width` holds."""
        super().__init__()
        config = copy.deepcopy(config)
        config.hidden_size = width
        config.num_attention_heads = config.num_key_value_heads = width // config.head_dim
        self.body, self.softmax = LlamaModel(config), softmax
        del self.body.embed_tokens

    def rows(self, ids: Tensor) -> Tensor:
        """Of the table that is both embedding and head."""
        raise NotImplementedError

    def hidden(self, embedded: Tensor, batch: Batch) -> Tensor:
        return self.body(inputs_embeds=embedded, use_cache=False).last_hidden_state[batch.counted]

    def logits(self, batch: Batch, table: Tensor | None = None) -> Tensor:
        """`table` is the batch's rows, if they are at hand."""
        table = self.rows(batch.ids) if table is None else table
        hidden = self.hidden(functional.embedding(batch.tokens, table), batch)
        return torch.addmm(batch.offsets, hidden, table.T)

    @torch.no_grad()
    def table(self) -> Tensor:
        shares = self.softmax.shares
        return self.rows(torch.arange(len(shares), device=shares.device))

    def folded(self) -> dict[str, Tensor]:
        """The weights of the ordinary LlamaModel that computes the same."""
        return self.body.state_dict() | {"embed_tokens.weight": self.table()}


def share_repeated(sequences: Iterable[list[int]], history: int) -> float:
    """Of the answers, those that their own history holds."""
    repeats = [s[n] in s[max(0, n - history) : n] for s in sequences for n in range(1, len(s))]
    return sum(repeats) / len(repeats)
