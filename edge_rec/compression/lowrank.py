"""The three steps of OD-LLM, for one linear layer.

W is (m, n). X is (n, tokens), the layer's inputs, and enters only through its Gram matrix
XXᵀ/tokens, which is (n, n). Everything is float64.
"""

import torch
from torch import Tensor

DAMPING = 1e-6
"""This is λ as a share of the Gram matrix's mean diagonal. XXᵀ is often singular without it."""


def damping(gram: Tensor) -> float:
    return DAMPING * (gram.diagonal().mean().item() or 1.0)


def whitening(gram: Tensor) -> Tensor:
    """Return the lower triangular S (n, n) with SSᵀ = XXᵀ + λI. This is step 1."""
    damped = gram.clone()
    damped.diagonal().add_(damping(gram))
    return torch.linalg.cholesky(damped)


def decompose(weight: Tensor, s: Tensor | None) -> dict[str, Tensor]:
    """Return WS = UΣVᵀ as `energy` (Σ², falling) and `vectors` (the smaller of U and V).

    They come from the smaller square's eigenvectors: several times faster than a full SVD.
    """
    matrix = weight if s is None else weight @ s
    square = matrix @ matrix.T if matrix.shape[0] <= matrix.shape[1] else matrix.T @ matrix
    energy, vectors = torch.linalg.eigh(square)
    return {"energy": energy.flip(0).clamp(min=0), "vectors": vectors.flip(1).contiguous()}


def truncate(
    weight: Tensor, s: Tensor | None, rank: int, vectors: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the factors U_r (m, r) and Σ_r V_rᵀ S⁻¹ (r, n). This is step 2. None is S = I.

    The second equals U_rᵀW, so S is never inverted.
    """
    left = (decompose(weight, s)["vectors"] if vectors is None else vectors)[:, :rank]
    left = left.to(weight.device, copy=True)
    if weight.shape[0] > weight.shape[1]:
        left = torch.linalg.qr(weight @ (left if s is None else s @ left)).Q
    return left, left.T @ weight


def align(weight: Tensor, left: Tensor, right: Tensor, gram: Tensor) -> Tensor:
    """Return U′ = W X′ Dᵀ (DDᵀ)⁻¹ with D = right · X′ and `gram` that of X′. This is step 3.

    It is solved as a damped correction to `left`, so a direction that the calibration
    samples never excite keeps its value from step 2.
    """
    cross = gram @ right.T
    normal = right @ cross
    residual = weight @ cross - left @ normal
    # Each row of D is damped by its own scale, since the rows' scales fall with Σ.
    normal.diagonal().add_(damping(gram) * right.square().sum(1) + torch.finfo(gram.dtype).tiny)
    return left + torch.linalg.solve(normal, residual.T).T


def balance(left: Tensor, right: Tensor, s: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the same product, with each factor carrying √Σ and both of the same size.

    A quantized block shares one scale, and f16 has a narrow range. With all of Σ on one side,
    the weak components would be rounded away beside the strong ones.
    """
    return balance_by(left, right, (right if s is None else right @ s).norm(dim=1))


def balance_by(left: Tensor, right: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Do as `balance` does, for a `left` of unit columns and the RMS `sigma` of right · x."""
    if not sigma.any():
        return left, right
    scale = sigma.clamp(min=1e-8 * sigma.max()).sqrt()
    left, right = left * scale, right / scale[:, None]
    even = (right.square().mean() / left.square().mean()) ** 0.25
    return left * even, right / even
