import numpy as np
import pytest
import torch

from edge_rec.compression.lowrank import align, damped, decompose, decompose_by_outputs, truncate
from edge_rec.compression.ranks import choose_ranks, parameters
from edge_rec.core.errors import UserError


def layer(m, n, tokens=400):
    """W, and inputs X whose channels are correlated and of very different sizes."""
    torch.manual_seed(0)
    mixing = torch.randn(n, n).double() * torch.logspace(0, -2, n)
    return torch.randn(m, n).double(), mixing @ torch.randn(n, tokens).double()


def gram(x):
    return x @ x.T / x.shape[1]


def whitened(w, x, rank=9):
    return truncate(w, decompose(w, damped(gram(x))), rank)


def aligned(w, left, right, x):
    return align(w, left, right, gram(x) @ right.T, gram(x).diagonal().mean().item())


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (32, 32)])
def test_the_truncation_error_is_the_sum_of_the_dropped_squares(shape):
    w, x = layer(*shape)
    s = np.linalg.cholesky(damped(gram(x)).numpy())
    u, sigma, vt = np.linalg.svd(w.numpy() @ s, full_matrices=False)
    left, right = whitened(w, x)
    error = (((w - left @ right).numpy() @ s) ** 2).sum()
    assert error == pytest.approx((sigma[9:] ** 2).sum(), rel=1e-9)
    by_the_paper = u[:, :9] * sigma[:9] @ vt[:9] @ np.linalg.inv(s)
    np.testing.assert_allclose(left @ right, by_the_paper, atol=1e-8)
    left, right = truncate(w, decompose_by_outputs(w, gram(w @ x)), 9)
    np.testing.assert_allclose(left @ right, by_the_paper, atol=1e-4)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_without_whitening_it_is_the_plain_svd(shape):
    w, _ = layer(*shape)
    left, right = truncate(w, decompose(w, None), 9)
    dropped = np.linalg.svd(w.numpy(), compute_uv=False)[9:]
    assert (w - left @ right).square().sum().item() == pytest.approx((dropped**2).sum())


def test_alignment_is_the_least_squares_fit_on_the_drifted_inputs():
    w, x = layer(24, 40)
    drifted = x + 0.5 * torch.randn_like(x)
    left, right = whitened(w, x)
    expected = np.linalg.lstsq((right @ drifted).T.numpy(), (w @ drifted).T.numpy())[0].T
    np.testing.assert_allclose(aligned(w, left, right, drifted), expected, atol=1e-5)
    assert np.abs(left.numpy() - expected).max() > 1e-3


@pytest.mark.parametrize("case", ["one token", "a dead channel", "no input", "no weights"])
@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_singular_problems_give_finite_factors(case, shape):
    w, x = layer(*shape, tokens=1 if case == "one token" else 400)
    x[: len(x) if case == "no input" else 1] = 0
    w *= case != "no weights"
    for left, right in (whitened(w, x), truncate(w, decompose_by_outputs(w, gram(w @ x)), 9)):
        refitted = aligned(w, left, right, x)
        assert refitted.half().isfinite().all() and right.half().isfinite().all()
        assert ((w - refitted @ right) @ x).norm() <= 0.5 * (w @ x).norm()


def test_the_factors_have_the_same_size_and_share_each_singular_value():
    w, x = layer(24, 40)
    left, right = whitened(1e3 * w, 1e4 * x)
    assert left.square().mean().item() == pytest.approx(right.square().mean().item())
    ratios = (right @ x).norm(dim=1) / left.norm(dim=0)
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)


SMOLLM2 = {
    f"{block}.{number}": shape
    for block in range(30)
    for number, shape in enumerate([(576, 576)] * 2 + [(192, 576)] * 2 + [(1536, 576)] * 3)
}


def test_a_multiple_of_one_gives_the_papers_ranks():
    assert set(choose_ranks(SMOLLM2, 0.5, 1).values()) == {144, 72, 209}
    assert choose_ranks({"w": (200, 200)}, 0.29, 1) == {"w": 29}


@pytest.mark.parametrize("keep", [0.1, 0.2, 0.33, 0.5, 0.8, 1.0])
def test_ranks_are_multiples_that_use_the_budget_and_stay_inside_it(keep):
    ranks = choose_ranks(SMOLLM2, keep, 32)
    assert all(rank > 0 and rank % 32 == 0 for rank in ranks.values())
    kept = parameters(SMOLLM2, ranks) / sum(m * n for m, n in SMOLLM2.values())
    assert keep - 0.001 < kept <= keep


def test_a_budget_that_cannot_be_met_is_refused_with_the_least_that_can():
    with pytest.raises(UserError, match=r"keeps 0\.093 .*--rank-multiple"):
        choose_ranks(SMOLLM2, 0.05, 32)
