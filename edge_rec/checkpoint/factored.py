"""Layers and tables held as the product of two thin matrices."""

from torch import Tensor, nn


class FactoredLinear(nn.Module):
    """Computes left · (right · x) + bias, with left (m, r) and right (r, n)."""

    def __init__(self, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.left = nn.Parameter(left)
        self.right = nn.Parameter(right)
        self.bias = None if bias is None else nn.Parameter(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        narrow = nn.functional.linear(inputs, self.right)
        return nn.functional.linear(narrow, self.left, self.bias)


class FactoredEmbedding(nn.Module):
    """A table of short rows, weight (vocabulary, r), widened by left (width, r)."""

    def __init__(self, weight: Tensor, left: Tensor, scale: float = 1.0) -> None:
        super().__init__()
        self.scale = scale
        self.weight = nn.Parameter(weight)
        self.left = nn.Parameter(left)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = nn.functional.embedding(tokens, self.weight)
        # Under autocast, the residual stream and RoPE take their precision from this.
        return nn.functional.linear(rows, self.left).to(rows.dtype) * self.scale


class FactoredHead(nn.Module):
    """Computes weight · (right · x), with weight (vocabulary, r) and right (r, width)."""

    def __init__(self, weight: Tensor, right: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.right = nn.Parameter(right)

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(nn.functional.linear(inputs, self.right), self.weight)
