"""The embedding and head rows of the item tokens that a pretrained model gains.

Each new token has features f from the teacher's table. Its embedding is f·P_in + b + e, and its
head row f·P_out + u. The two maps are shared, so every step teaches all tokens. The rows e and u
are for semantic codes, whose few tokens are each seen often, and whose features are only means.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from edge_rec.prompts.catalog import TokenLists

_RATE_IN, _RATE_OUT, _RATE_OWN = 3.0, 0.3, 3.0
"""The parts' learning rates, as multiples of the recipe's. They scale the parameters."""


def token_features(table: Tensor, paths: TokenLists, tokens: Tensor) -> Tensor:
    """Return (tokens, d) features at unit variance: the mean residual of each token's items.

    With one token an item, that is the item's own row of `table`.
    """
    residuals = table.cpu() - table.cpu().mean(0)
    features = torch.zeros(max(int(paths.tokens.max()), int(tokens.max())) + 1, table.shape[1])
    for depth in range(int(paths.lengths.max())):
        items = torch.from_numpy((paths.lengths > depth).nonzero()[0])
        here = torch.from_numpy(paths.tokens[paths.starts[items] + depth].reshape(-1)).long()
        sums = torch.zeros_like(features).index_add_(0, here, residuals[items])
        means = sums / here.bincount(minlength=len(features)).clamp(min=1)[:, None]
        residuals[items] -= means[here]
        features += means
    features = features[tokens]
    return features / features.square().mean(0).sqrt().clamp(min=1e-6)


def embedding_scale(model: PreTrainedModel) -> float:
    """Return what the model multiplies an embedding row by as it reads it: √width for Gemma."""
    return float(getattr(model.get_input_embeddings(), "scalar_embed_scale", 1.0))


class NewTokens(nn.Module):
    tokens: Tensor
    features: Tensor

    def __init__(
        self, tokens: Tensor, features: Tensor, text_rows: Tensor, *, own_rows: bool
    ) -> None:
        """`tokens` are rising ids. Their embeddings start with the text's mean and spread."""
        super().__init__()
        (count, d), width, text_rows = features.shape, text_rows.shape[1], text_rows.float()
        self.register_buffer("tokens", tokens, persistent=False)
        self.register_buffer("features", features, persistent=False)
        spread = text_rows.std(0).mean().item()
        self.map_in = nn.Parameter(torch.randn(d, width) * spread / d**0.5 / _RATE_IN)
        self.bias = nn.Parameter(text_rows.mean(0))
        self.map_out = nn.Parameter(torch.zeros(d, width))
        self.own = nn.Parameter(torch.zeros(2, count, width)) if own_rows else None
        self.text_shift = nn.Parameter(torch.zeros(width))
        """Subtracted from every old row of the head, to lower all text against the new tokens.

        Adding it to the new rows would give the same model, but spend their bits when quantized.
        """

    def embeddings(self, places: Tensor) -> Tensor:
        rows = self.features[places] @ (_RATE_IN * self.map_in) + self.bias
        if self.own is None:
            return rows
        return rows + _RATE_OWN * functional.embedding(places, self.own[0])

    def logits(self, states: Tensor) -> Tensor:
        logits = (states @ (_RATE_OUT * self.map_out).T) @ self.features.T
        return logits if self.own is None else logits + states @ (_RATE_OWN * self.own[1]).T

    @torch.no_grad()
    def fold_into(self, model: PreTrainedModel) -> None:
        """Write the rows into the model, which then has a head of its own."""
        embedding, device = model.get_input_embeddings().weight, self.tokens.device
        head = model.lm_head.weight - self.text_shift
        head[self.tokens] = self.logits(torch.eye(head.shape[1], device=device)).T
        rows = self.embeddings(torch.arange(len(self.tokens), device=device))
        embedding[self.tokens] = rows / embedding_scale(model)
        model.lm_head.weight = nn.Parameter(head)
        model.config.tie_word_embeddings = False
