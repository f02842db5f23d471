"""The searched encoders: the K and IQ types, and the 4- and 5-bit types under importance."""

import numpy as np
import pytest

import apr
from tests.quant.samples import (
    FLOATS,
    SEARCHED_TYPES,
    SEARCHES,
    WEIGHTED_TYPES,
    digest,
    fixed_noise,
    gguf_dequantize,
    normal,
)

# ggml's RMSE on normal(2**18), without importance or, where it needs some, with the same for every column.
GGML_RMSE = {
    "Q2_K": 0.2969,
    "Q3_K": 0.1504,
    "Q4_K": 0.07129,
    "Q5_K": 0.03603,
    "Q6_K": 0.01768,
    "IQ1_S": 0.4843,
    "IQ1_M": 0.5808,
    "IQ2_XXS": 0.343,
    "IQ2_XS": 0.2994,
    "IQ2_S": 0.2646,
    "IQ3_XXS": 0.213,
    "IQ3_S": 0.1658,
    "IQ4_NL": 0.07581,
    "IQ4_XS": 0.07639,
}

# The same on 1 + 0.02 * normal(2**14).
GGML_RMSE_AROUND_ONE = {
    "Q2_K": 0.04452,
    "Q3_K": 0.0216,
    "Q4_K": 0.01719,
    "Q5_K": 0.009072,
    "Q6_K": 0.008083,
    "IQ1_S": 0.257,
    "IQ1_M": 0.2278,
    "IQ2_XXS": 0.3289,
    "IQ2_XS": 0.08671,
    "IQ2_S": 0.07388,
    "IQ3_XXS": 0.1632,
    "IQ3_S": 0.1614,
    "IQ4_NL": 0.01967,
    "IQ4_XS": 0.02197,
}

# The same on abs(normal(2**14)).
GGML_RMSE_POSITIVE = {"Q2_K": 0.1888, "Q4_K": 0.04284, "Q5_K": 0.02075}

# These change only when the search is changed on purpose.
GOLDEN = {
    ("Q4_K", False): "06b7e19791df544b",
    ("Q5_K", False): "58cc481855bc6350",
    ("Q6_K", False): "50f6f923f7a6df4d",
    ("Q4_0", True): "0c3937cd103e163d",
    ("Q4_1", True): "6f4fe46b11cacd93",
    ("Q5_0", True): "db27415db7a07603",
    ("Q5_1", True): "254f959bb2a3b75a",
    ("Q4_K", True): "ddcafca1a704f002",
    ("Q5_K", True): "9261edf149b70470",
    ("Q6_K", True): "4f3ac9ae5e70e04b",
    ("Q2_K", False): "fc0ab9648e2a95af",
    ("Q2_K", True): "97a27322e2338b46",
    ("Q3_K", False): "02bd8e7191743875",
    ("Q3_K", True): "55eb7be932573ae2",
    ("IQ1_S", False): "d8fe167661d33294",
    ("IQ1_S", True): "8f9e7d128b71f37f",
    ("IQ1_M", False): "4ba46f3f09ce14c7",
    ("IQ1_M", True): "ecbf90b3bf67b8aa",
    ("IQ2_XXS", False): "7d97e04765280dc4",
    ("IQ2_XXS", True): "2665c86005915b2d",
    ("IQ2_XS", False): "b4feec890e3c6ad1",
    ("IQ2_XS", True): "86dfcb56cd6e2d7a",
    ("IQ2_S", False): "3845e864b3493029",
    ("IQ2_S", True): "9f31dd9306717b7a",
    ("IQ3_XXS", False): "5fb716586164eaec",
    ("IQ3_XXS", True): "77f2bc3d444620c8",
    ("IQ3_S", False): "74ac179814a1a1e1",
    ("IQ3_S", True): "d3bd2bcb853c6dd1",
    ("IQ4_NL", False): "a5cbf9a9dfa2165e",
    ("IQ4_NL", True): "35f532cec8301816",
    ("IQ4_XS", False): "5f14824a105bf6b2",
    ("IQ4_XS", True): "909c9471438fa138",
}


def decoded(x, dtype, importance=None):
    return gguf_dequantize(apr.quantize(x, dtype, importance=importance).data, dtype)


def golden_digest(dtype, weighted, threads):
    x, importance = fixed_noise()
    return digest(apr.quantize(x, dtype, importance=importance if weighted else None, threads=threads).data)


@pytest.mark.parametrize(("dtype", "weighted"), SEARCHES)
@pytest.mark.parametrize("threads", [1, 3])
def test_bytes_are_the_same_everywhere(backend, dtype, weighted, threads):
    assert golden_digest(dtype, weighted, threads) == GOLDEN[dtype, weighted]


@pytest.mark.parametrize("dtype", SEARCHED_TYPES)
def test_error_is_a_percent_below_ggml(dtype):
    x = normal(1, 2**18)
    assert np.sqrt(np.square(decoded(x, dtype) - x).mean()) < 0.99 * GGML_RMSE[dtype]


@pytest.mark.parametrize("dtype", SEARCHED_TYPES)
def test_values_far_above_zero_are_as_close_as_ggmls(dtype):
    x = 1 + 0.02 * normal(1, 2**14)
    assert np.sqrt(np.square(decoded(x, dtype) - x).mean()) < 1.02 * GGML_RMSE_AROUND_ONE[dtype]


@pytest.mark.parametrize("dtype", GGML_RMSE_POSITIVE)
def test_positive_values_get_positive_minimums(backend, dtype):
    x = abs(normal(1, 2**14))
    assert np.sqrt(np.square(decoded(x, dtype) - x).mean()) < 0.95 * GGML_RMSE_POSITIVE[dtype]


@pytest.mark.parametrize(("dtype", "weighted"), SEARCHES)
def test_a_block_depends_on_neither_its_neighbours_nor_its_float_type(backend, dtype, weighted):
    x = np.round(normal(19, 512) * 32) / 32  # exact in every type
    importance = np.square(normal(512)) if weighted else None
    rows = [apr.quantize(row, dtype, importance=importance).data for row in x]
    for source in (*FLOATS, np.float64):
        np.testing.assert_array_equal(apr.quantize(x.astype(source), dtype, importance=importance).data, rows)


def special_blocks():
    x = normal(256)
    outlier = np.arange(256) == 77
    return {
        "zero": 0 * x,
        "constant": 0 * x + 0.7,
        "negative constant": 0 * x - 0.7,
        "positive": abs(x) + 2,
        "negative": -abs(x) - 2,
        "narrow": x * 1e-3 - 1,
        "subnormal scales": x * 1e-5,
        "tiny": x * 1e-30,
        "denormal": x * 1e-42,
        "large": x * 1e4,
        "lone": 5.0 * outlier,
        "outlier": x + 1000 * outlier,
        "negative outlier": x - 1000 * outlier,
    }


@pytest.mark.parametrize("dtype", WEIGHTED_TYPES)
@pytest.mark.parametrize("weight", [None, 0.0, 1e-44, 1.0, 3e38])
def test_special_blocks_decode_close(backend, dtype, weight):
    for name, block in special_blocks().items():
        x = block.astype(np.float32)
        error = abs(decoded(x, dtype, None if weight is None else np.full(256, weight)) - x).max()
        step = abs(x).max() * 2 / (2 ** int(dtype.lstrip("IQ")[0]) - 1)
        assert error <= (1.2 * step + 2**-24 if x.any() else 0), name


@pytest.mark.parametrize("dtype", WEIGHTED_TYPES)
def test_columns_of_no_importance_are_not_lost(dtype):
    x, importance = normal(64, 512), np.ones(512)
    importance[:288] = importance[::3] = 0
    error = decoded(x, dtype, importance) - x
    allowed = 1.6 if dtype == "IQ3_XXS" else 1.5  # they take the wrong signs that its parity rule demands
    assert error[:, importance == 0].std() < allowed * (decoded(x, dtype) - x).std()


@pytest.mark.parametrize("dtype", WEIGHTED_TYPES)
def test_importance_moves_the_error_away_from_its_columns(dtype):
    x, importance = normal(200, 768), np.ones(768)
    heavy = np.random.default_rng(0).choice(768, 20, replace=False)
    importance[heavy] = 1000
    assert (decoded(x, dtype, importance) - x)[:, heavy].std() < 0.6 * (decoded(x, dtype) - x)[:, heavy].std()


@pytest.mark.parametrize(
    ("importance", "message"),
    [
        (np.ones(256), "each of 512 columns, not 256"),
        (np.ones((2, 256)), r"not the shape \(2, 256\)"),
        (np.full(512, -1.0), "finite and not negative"),
        (np.full(512, np.nan), "finite and not negative"),
        (np.full(512, np.inf), "finite and not negative"),
    ],
)
def test_bad_importance_is_refused(importance, message):
    with pytest.raises(ValueError, match=message):
        apr.quantize(normal(2, 512), "q4_k", importance=importance)
