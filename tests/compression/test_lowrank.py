import numpy as np
import pytest
import torch

from edge_rec.compression.lowrank import align, balance, damping, truncate, whitening
from edge_rec.compression.ranks import choose_ranks, parameters
from edge_rec.core.errors import UserError


def layer(m, n, tokens=400):
    """W, and inputs X whose channels are correlated and of very different sizes."""
    torch.manual_seed(0)
    mixing = torch.randn(n, n).double() * torch.logspace(0, -2, n)
    return torch.randn(m, n).double(), mixing @ torch.randn(n, tokens).double()


def gram(x):
    return x @ x.T / x.shape[1]


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (32, 32)])
def test_the_truncation_error_is_the_sum_of_the_dropped_squares(shape):
    w, x = layer(*shape)
    s = whitening(gram(x))
    left, right = truncate(w, s, 9)
    lost = w - left @ right
    error = (lost @ x).square().sum() / x.shape[1] + damping(gram(x)) * lost.square().sum()
    u, sigma, vt = np.linalg.svd((w @ s).numpy(), full_matrices=False)
    assert error.item() == pytest.approx((sigma[9:] ** 2).sum(), rel=1e-9)
    by_the_paper = u[:, :9] * sigma[:9] @ vt[:9] @ np.linalg.inv(s.numpy())
    np.testing.assert_allclose(left @ right, by_the_paper, atol=1e-8)


def test_without_whitening_it_is_the_plain_svd():
    w, _ = layer(24, 40)
    left, right = truncate(w, None, 9)
    dropped = np.linalg.svd(w.numpy(), compute_uv=False)[9:]
    assert (w - left @ right).square().sum().item() == pytest.approx((dropped**2).sum())


def test_alignment_is_the_least_squares_fit_on_the_drifted_inputs():
    w, x = layer(24, 40)
    drifted = x + 0.5 * torch.randn_like(x)
    left, right = truncate(w, whitening(gram(x)), 9)
    expected = np.linalg.lstsq((right @ drifted).T.numpy(), (w @ drifted).T.numpy())[0].T
    np.testing.assert_allclose(align(w, left, right, gram(drifted)), expected, atol=1e-5)
    assert np.abs(left.numpy() - expected).max() > 1e-3


@pytest.mark.parametrize("case", ["one token", "a dead channel", "no input", "no weights"])
@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_singular_problems_give_finite_factors(case, shape):
    w, x = layer(*shape, tokens=1 if case == "one token" else 400)
    x[: len(x) if case == "no input" else 1] = 0
    w *= case != "no weights"
    s = whitening(gram(x))
    left, right = truncate(w, s, 9)
    left, right = balance(align(w, left, right, gram(x)), right, s)
    assert left.half().isfinite().all() and right.half().isfinite().all()
    assert ((w - left @ right) @ x).norm() <= 0.5 * (w @ x).norm()


def test_balancing_keeps_the_product_and_evens_the_sizes():
    w, x = layer(24, 40)
    s = whitening(gram(1e4 * x))
    left, right = truncate(1e3 * w, s, 9)
    new_left, new_right = balance(left, right, s)
    np.testing.assert_allclose(new_left @ new_right, left @ right, atol=1e-8)
    assert new_left.square().mean().item() == pytest.approx(new_right.square().mean().item())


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
