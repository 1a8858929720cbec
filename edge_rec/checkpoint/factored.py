"""A linear layer held as the product of two thin matrices."""

from torch import Tensor, nn


class FactoredLinear(nn.Module):
    """y = left · (right · x) + bias, with left (m, r) and right (r, n)."""

    def __init__(self, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.left = nn.Parameter(left)
        self.right = nn.Parameter(right)
        self.bias = None if bias is None else nn.Parameter(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        narrow = nn.functional.linear(inputs, self.right)
        return nn.functional.linear(narrow, self.left, self.bias)
