"""The product of floats in integers, and attention, against NumPy's float64."""

import ml_dtypes
import numpy as np
import pytest

from apr import _kernels

pytestmark = pytest.mark.usefixtures("backend")
on_x86 = pytest.mark.parametrize(
    "backend", [each for each in _kernels.backends() if "avx" in each], indirect=True
)
on_vectors = pytest.mark.parametrize(
    "backend", [each for each in _kernels.backends() if each != "scalar"], indirect=True
)

FINE, ROUGH, COARSE = range(3)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def multiply(a, b, *, precision=FINE, upper=False, threads=1):
    y = np.full((len(a), len(b)), np.nan, np.float32)
    _kernels.multiply_rounded(a, b, y, precision, False, upper, threads, 0)
    return y


def relative_errors(y, a, b):
    a, b = np.float64(a), np.float64(b)
    return abs(y - a @ b.T) / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))


@pytest.mark.usefixtures("dot_instruction")
@pytest.mark.parametrize(("precision", "bound"), [(FINE, 1e-4), (ROUGH, 6e-3), (COARSE, 3e-2)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (33, 17, 255), (300, 130, 600)])
@on_x86
def test_any_shape_and_layout(shape, precision, bound):
    a, b = normal(shape[0], shape[2]), normal(shape[1], 2 * shape[2])[:, ::2]
    y = multiply(a, b, precision=precision)
    assert relative_errors(y, a, b).max() < bound
    assert np.array_equal(y, multiply(np.asfortranarray(a), b.copy(), precision=precision, threads=3))


@pytest.mark.usefixtures("dot_instruction")
@pytest.mark.parametrize("precision", [FINE, ROUGH, COARSE])
@on_x86
def test_the_largest_sums_do_not_overflow(precision):
    """Equal rows reach the bound of Cauchy and Schwarz, whether they are flat or have one outlier."""
    a = np.float32([np.ones(512), -np.ones(512), np.eye(512)[7] * 1e15, np.resize([1e-18, -1e-18], 512)])
    assert relative_errors(multiply(a, a, precision=precision), a, a).max() < (5e-4, 0.01, 0.06)[precision]


@on_x86
def test_an_upper_triangle_is_that_of_the_whole_product():
    x = normal(700, 300).T
    assert np.array_equal(np.triu(multiply(x, x, upper=True)), np.triu(multiply(x, x)))


@on_x86
def test_an_outlier_costs_a_rough_product_no_more_than_its_energy():
    """Plain bytes would give the other 255 values of the run almost no steps, and err five times as much."""
    a, b = normal(64, 256), normal(65, 256)
    a[:, 9] = 300
    assert np.sqrt(np.mean(relative_errors(multiply(a, b, precision=ROUGH), a, b) ** 2)) < 8e-4


@on_x86
def test_a_weights_rough_error_averages_out_over_batches():
    x, weight = normal(200, 64, 256), normal(32, 256)
    x[:, :-1] = x[0, :-1]
    results = np.array([multiply(batch, weight, precision=ROUGH)[:-1] for batch in x])
    assert relative_errors(results.mean(0), x[0, :-1], weight).max() < 3e-4


@pytest.mark.parametrize("precision", [FINE, ROUGH, COARSE])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@on_x86
def test_a_value_that_is_not_finite_spoils_only_its_row(value, precision):
    a = normal(3, 300)
    a[1, 280] = value
    assert np.isfinite(multiply(a, normal(2, 300), precision=precision)).tolist() == [
        [True] * 2,
        [False] * 2,
        [True] * 2,
    ]


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="does not give"):
        _kernels.multiply_rounded(normal(2, 3), normal(4, 5), normal(2, 4), FINE, False, False, 1, 0)
    with pytest.raises(ValueError, match="no kernel"):
        _kernels.attend(normal(1, 4, 3, 8), normal(1, 2, 4, 8), normal(1, 2, 4, 8), normal(96), 1, 1, 0)


@pytest.mark.parametrize(("length", "size"), [(4, 4), (100, 20), (132, 256)])
@on_vectors
def test_causal_attention(length, size):
    q, k, v = 3 * normal(2, length, 6, size), normal(2, 2, length, size), normal(2, 2, length, 8)
    found = np.empty((2, length, 6, 8), np.float32)
    _kernels.attend(q, k, v, found, size**-0.5, 2, 0)
    scores = np.einsum("sqhd,shkd->shqk", np.float64(q), k.repeat(3, 1)) * size**-0.5
    weights = np.tril(np.exp(scores))
    expected = np.einsum("shqk,shkd->sqhd", weights / weights.sum(-1, keepdims=True), v.repeat(3, 1))
    np.testing.assert_allclose(found, expected, atol=3e-5)


@pytest.mark.parametrize(("length", "size"), [(1, 16), (67, 64), (80, 128)])
@on_vectors
def test_attention_from_the_last_token(length, size):
    q, k, v = 3 * normal(2, 6, size), normal(2, 2, 80, size), -normal(2, 2, 80, size)[..., ::-1].copy()
    k, v = k.astype(ml_dtypes.bfloat16), v.astype(ml_dtypes.bfloat16)
    bits = k.view(np.uint16), v.view(np.uint16)
    _kernels.attend_last(q, *bits, found := np.empty_like(q), length, size**-0.5, 2, 0)
    keys, values = (np.float64(each[:, :, :length].repeat(3, 1)) for each in (k, v))
    weights = np.exp(np.einsum("shd,shkd->shk", np.float64(q), keys) * size**-0.5)
    expected = np.einsum("shk,shkd->shd", weights / weights.sum(-1, keepdims=True), values)
    np.testing.assert_allclose(found, expected, atol=3e-5)
    with pytest.raises(ValueError, match="no kernel"):
        _kernels.attend_last(q, *bits, found, 81, 1, 1, 0)
    with pytest.raises(ValueError, match="must be uint16"):
        _kernels.attend_last(q, np.float32(k), np.float32(v), found, length, 1, 1, 0)
