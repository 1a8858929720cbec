"""The three steps of OD-LLM, for one linear layer.

W is (m, n). X is (n, tokens), the layer's inputs, and enters only through its Gram matrix
XXᵀ/tokens = SSᵀ. The U of WS = UΣVᵀ is also that of WSSᵀWᵀ = UΣ²Uᵀ, and Σ_r V_rᵀ S⁻¹ = U_rᵀW. So S
itself is never needed. Everything is float64.
"""

import torch
from torch import Tensor

DAMPING = 1e-6
"""λ as a share of the Gram matrix's mean diagonal. XXᵀ is often singular without it."""
_ROUNDING = 1e-13
"""The share of WᵀW's trace that keeps it positive definite, whatever W's rank."""


def damped(gram: Tensor) -> Tensor:
    """Return XXᵀ + λI."""
    made = gram.clone()
    made.diagonal().add_(DAMPING * (gram.diagonal().mean().item() or 1.0))
    return made


def decompose(weight: Tensor, gram: Tensor | None) -> dict[str, Tensor]:
    """Return WS = UΣVᵀ as `energy` (Σ², falling) and `vectors`. A `gram` of None is S = I.

    The vectors are U if m ≤ n. Otherwise W = QR, the smaller RS is decomposed, and U = W·vectors.
    """
    is_tall = len(weight) > weight.shape[1]
    r = weight
    if is_tall:
        square = weight.T @ weight
        square.diagonal().add_(_ROUNDING * (square.trace().item() or 1.0))
        r = torch.linalg.cholesky(square, upper=True)
    found = _eigenvectors((r if gram is None else r @ gram) @ r.T)
    if is_tall:
        found["vectors"] = torch.linalg.solve_triangular(r, found["vectors"], upper=True)
    return found


def decompose_by_outputs(weight: Tensor, outputs: Tensor) -> dict[str, Tensor]:
    """Do as `decompose` does, from WXXᵀWᵀ. λ is that of white inputs with outputs of this size."""
    square = weight @ weight.T
    size = outputs.trace().item() / (square.trace().item() or 1.0)
    return _eigenvectors(outputs + DAMPING * (size or 1.0) * square)


def _eigenvectors(square: Tensor) -> dict[str, Tensor]:
    energy, vectors = torch.linalg.eigh(square)
    return {"energy": energy.flip(0).clamp(min=0), "vectors": vectors.flip(1)}


def dropped_energy(energy: Tensor) -> Tensor:
    """Return the sum of the σ² that ranks 0, 1, 2 and so on drop."""
    return torch.nn.functional.pad(energy.flip(0).cumsum(0).flip(0), (0, 1))


def truncate(weight: Tensor, decomposed: dict[str, Tensor], rank: int) -> tuple[Tensor, Tensor]:
    """Return the factors U_r (m, r) and Σ_r V_rᵀ S⁻¹ (r, n), balanced. This is step 2."""
    left = decomposed["vectors"][:, :rank].to(weight.device).contiguous()
    if len(left) < len(weight):
        left = weight @ left
    return balance(left, left.T @ weight, decomposed["energy"][:rank].sqrt().to(weight.device))


def align(weight: Tensor, left: Tensor, right: Tensor, cross: Tensor, size: float) -> Tensor:
    """Return U′ = W X′ Dᵀ (DDᵀ)⁻¹, with D = right · X′ and `cross` X′Dᵀ. This is step 3.

    `size` is the mean diagonal of X′X′ᵀ. U′ is solved as a damped correction to `left`, so a
    direction that the calibration samples never excite keeps its value from step 2.
    """
    normal = right @ cross
    residual = weight @ cross - left @ normal
    # Each row of D is damped by its own scale, since the rows' scales fall with Σ.
    normal.diagonal().add_(DAMPING * size * right.square().sum(1) + torch.finfo(cross.dtype).tiny)
    return left + torch.linalg.solve(normal, residual.T).T


def balance(left: Tensor, right: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Return the same product, with each factor carrying √Σ and both of the same size.

    `left` has unit columns, and `sigma` is the RMS of right · x. A quantized block shares one
    scale, and f16 has a narrow range. With all of Σ on one side, the weak components would be
    rounded away beside the strong ones.
    """
    if not (sigma.any() and right.any()):
        return left, right
    scale = sigma.clamp(min=1e-8 * sigma.max()).sqrt()
    left, right = left * scale, right / scale[:, None]
    even = (right.square().mean() / left.square().mean()) ** 0.25
    return left * even, right / even
