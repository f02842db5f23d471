"""GPTQ and drift correction, each against its textbook form in NumPy's float64."""

import numpy as np
import pytest

import apr
from apr.dtypes import DTYPES

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]

Q4_0 = DTYPES["Q4_0"]
TOKENS, COLUMNS = 512, 96


@pytest.fixture
def X(torch):
    """Correlated inputs, whose columns differ in energy."""
    shared = torch.randn(TOKENS, 12) @ torch.randn(12, COLUMNS)
    return (shared + torch.randn(TOKENS, COLUMNS)) * torch.randn(COLUMNS).exp()


def hessian_of(X, D=None):
    from apr.calibration.gptq import Hessian

    hessian = Hessian(X.shape[1])
    for rows in (slice(100), slice(100, None)):
        hessian.add(X[rows], None if D is None else D[rows])
    return hessian


def damping(X, strength=1):
    """What docs/quality.md says is added to the diagonal of H."""
    energy = np.square(X).sum(0)
    median = np.sort(energy)[(COLUMNS - 1) // 2]
    return (energy + 0.75 * median) * (1 + strength * (0.2 + 0.5 * COLUMNS / TOKENS)) - energy


def rounded(values):
    return apr.dequantize(apr.quantize(np.float32(values), "q4_0"))


def test_it_is_the_papers_algorithm(torch, X):
    """A transposed weight is rounded a whole column at a time, as in the paper."""
    from apr.calibration.gptq import column_importance, gptq, gptq_blocks
    from apr.runner.blocks import decode

    weight, hessian = torch.randn(64, COLUMNS), hessian_of(X)
    blocks = gptq_blocks(hessian, torch.arange(COLUMNS), 32)
    found = decode(gptq(weight, blocks, Q4_0, 1, transposed=True), Q4_0).T.numpy()

    X = X.double().numpy()
    perm = [block.columns.start + i for block in blocks for i in block.order.tolist()]
    H = (X.T @ X + np.diag(damping(X)))[perm][:, perm]
    Hinv = np.linalg.cholesky(np.linalg.inv(H)).T
    W = weight.double().numpy()[:, perm]
    for i in range(COLUMNS):
        err = (W[:, i] - rounded(W[None, :, i])[0]) / Hinv[i, i]
        W[:, i:] -= np.outer(err, Hinv[i, i:])
    assert np.isclose(found[:, perm], W, atol=1e-4).mean() > 0.98  # float32 may break a tie the other way.
    assert np.isclose(rounded(weight.T.numpy()).T[:, perm], W, atol=1e-4).mean() < 0.2
    np.testing.assert_allclose(column_importance(hessian, 32)[perm], Hinv.diagonal() ** -2, rtol=1e-3)
    block_energies = np.square(X).sum(0)[perm].reshape(-1, 32).sum(1).tolist()
    assert block_energies == sorted(block_energies, reverse=True)


def test_drift_correction_is_three_quarters_of_a_ridge_regression(torch, X):
    from apr.calibration.gptq import drift_correction

    D = X @ torch.randn(COLUMNS, 40) / 50 + torch.randn(TOKENS, 40)
    found = drift_correction(hessian_of(X, D))
    X, D = X.double().numpy(), D.double().numpy()
    penalty = np.diag(np.sqrt(damping(X, strength=3)))
    solution, *_ = np.linalg.lstsq(np.vstack([X, penalty]), np.vstack([D, np.zeros((COLUMNS, 40))]))
    np.testing.assert_allclose(found, 0.75 * solution.T, atol=1e-6)


def test_columns_that_the_text_leaves_quiet_do_not_take_the_others_errors(torch):
    from apr.calibration.gptq import Hessian, gptq, gptq_blocks
    from apr.runner.blocks import decode

    torch.manual_seed(0)
    weight, x, dtype = torch.randn(256, 64), torch.randn(4096, 8) @ torch.randn(8, 64), DTYPES["Q4_0"]
    x[:, ::8] *= 0.03
    hessian = Hessian(64)
    hessian.add(x)
    rounded = decode(gptq(weight, gptq_blocks(hessian, torch.arange(64), 32), dtype, 1), dtype)
    plain = torch.from_numpy(apr.dequantize(apr.quantize(weight.numpy(), "q4_0")))
    assert (x @ (rounded - weight).T).norm() < 0.8 * (x @ (plain - weight).T).norm()
    assert (rounded - weight)[:, ::8].norm() < 1.2 * (plain - weight)[:, ::8].norm()


@pytest.mark.parametrize(("share", "size"), [(0.7, 1e-3), (0.97, 1e-4)])
def test_a_majority_of_almost_silent_columns_does_not_swamp_the_scales(torch, share, size):
    """A norm with many tiny weights gives such inputs."""
    from apr.calibration.gptq import Hessian, gptq, gptq_blocks
    from apr.runner.blocks import decode, encode

    torch.manual_seed(0)
    x = torch.randn(8192, 512) + 0.15 * torch.randn(8192, 32) @ torch.randn(32, 512)
    seen, unseen = (x * torch.where(torch.rand(512) < share, size, 1)).chunk(2)
    weight, dtype, hessian = torch.randn(64, 512), DTYPES["Q4_K"], Hessian(512)
    hessian.add(seen)
    fed_back = gptq(weight, gptq_blocks(hessian, torch.arange(512), 256), dtype, 1)
    weighted = encode(weight, dtype, 1, importance=seen.square().mean(0).numpy())
    ours, plain = (
        (unseen @ (decode(rows, dtype) - weight).T).square().sum() for rows in (fed_back, weighted)
    )
    assert ours < 2 * plain  # Without a bound on what they take, it is over 20 times as much.


@pytest.mark.parametrize("rank", [1, 40, 900])
def test_the_factorization_in_integers_is_lapacks_even_for_inputs_of_low_rank(torch, rank):
    from apr.calibration.cholesky import cholesky_, cholesky_solve_

    x = torch.randn(4000, rank) @ torch.randn(rank, 900)
    x[7] *= 1000
    H, B = hessian_of(x).damped(0.16), torch.randn(300, 900)  # That is a quarter of the least damping.
    L = cholesky_(H.clone())
    np.testing.assert_allclose(L, np.linalg.cholesky(H.double()), atol=2e-3)
    expected = np.linalg.solve(H.double().numpy(), B.double().numpy().T).T
    assert np.linalg.norm(cholesky_solve_(B.clone(), L).numpy() - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(("name", "most"), [("MXFP4", 0.97), ("NVFP4", 0.9), ("TQ2_0", 0.5), ("Q2_0", 0.5)])
def test_searching_the_scales_beats_the_largest_weight(torch, name, most):
    from apr.calibration.gptq import Hessian, gptq, gptq_blocks
    from apr.runner.blocks import decode, encode

    W, dtype = torch.randn(64, 512) * torch.rand(64, 1), DTYPES[name]
    searched = gptq(W, gptq_blocks(Hessian(512), torch.arange(512), dtype.block_length), dtype, 1)
    ours, plain = ((decode(rows, dtype) - W).square().sum(1) for rows in (searched, encode(W, dtype, 1)))
    assert (ours <= 1.0001 * plain).all()
    assert (ours / plain).mean() < most
