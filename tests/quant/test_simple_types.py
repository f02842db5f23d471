"""The quantizers that round with no search, and all decoders, against gguf-py and ggml."""

import ml_dtypes
import numpy as np
import pytest

import apr
from tests.quant.samples import (
    BLOCK_TYPES,
    FLOATS,
    ROUNDED_TYPES,
    SIMPLE_TYPES,
    assert_same_bits,
    awkward,
    bounded_blocks,
    digest,
    fixed_noise,
    gguf_dequantize,
    gguf_quantize,
    normal,
    random_blocks,
)

pytestmark = pytest.mark.usefixtures("backend")

# Of what ggml_quantize_chunk writes for fixed_noise().
GGML_DIGESTS = {
    "F8_E4M3": "9cdf3fd979ba5780",
    "Q4_0": "ad2553ed2466e018",
    "Q4_1": "bac7c5e0c9807672",
    "Q5_0": "c3adda2fdf69de76",
    "Q5_1": "6661efa3f92cfb38",
    "Q8_0": "55ed1e7c746b98bd",
    "TQ1_0": "2f42ac70bac3fcf0",
    "TQ2_0": "c705473a2fd2bc22",
    "Q1_0": "acbb78fb527030ac",
    "Q2_0": "bad2b17ed4274db7",
    "MXFP4": "a7543fce552f10d9",
    "NVFP4": "71fcaa7e53e508bb",
}


@pytest.mark.parametrize("dtype", ROUNDED_TYPES)
def test_bytes_equal_ggmls(dtype):
    assert digest(apr.quantize(fixed_noise()[0], dtype).data) == GGML_DIGESTS[dtype]


@pytest.mark.parametrize("dtype", [name for name in ROUNDED_TYPES if name not in SIMPLE_TYPES[:4]])
def test_importance_is_ignored_where_ggml_ignores_it(dtype):
    x, importance = fixed_noise()
    assert digest(apr.quantize(x, dtype, importance=importance).data) == GGML_DIGESTS[dtype]


def test_f8_rounds_as_ml_dtypes_does():
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = x[abs(x) < 464]
    x = np.concatenate([x, np.nextafter(x, np.float32(0)), np.nextafter(x, 2 * x), np.float32([464, -464])])
    expected = x.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    np.testing.assert_array_equal(apr.quantize(x, "f8_e4m3").data, expected)


@pytest.mark.parametrize("dtype", ROUNDED_TYPES)
@pytest.mark.parametrize("size", [0, 1e-44, 1e-39, 1e-37])
def test_values_too_small_for_a_scale_stay_small(dtype, size):
    x = normal(33, 256) * np.float32(size)
    assert abs(apr.dequantize(apr.quantize(x, dtype))).max() <= 2 * abs(x).max()


def test_mxfp4_holds_the_largest_floats():
    x = np.tile(np.float32([np.finfo(np.float32).max, -3e38, 1e38, 0]), 8)
    np.testing.assert_allclose(apr.dequantize(apr.quantize(x, "mxfp4")), x, rtol=0.26)


@pytest.mark.parametrize("dtype", [*SIMPLE_TYPES, "TQ1_0", "TQ2_0"])
@pytest.mark.parametrize("source", [*FLOATS, np.float64])
def test_bytes_equal_gguf_py(dtype, source):
    x = awkward().astype(source) + source(0)  # gguf-py orders -0 and +0 differently from ggml
    np.testing.assert_array_equal(apr.quantize(x, dtype).data, gguf_quantize(x, dtype))


@pytest.mark.parametrize(
    ("dtype", "start", "rest", "fields"),
    [
        ("Q4_0", [0.0], 0.0, "0080"),
        ("Q4_0", [-0.0], -0.0, "0080"),
        ("Q5_0", [-0.0], 0.0, "0080"),
        ("Q8_0", [-0.0], -0.0, "0000"),
        ("Q4_1", [0.0], -0.0, "00000000"),
        ("Q4_1", [-0.0], 0.0, "00000080"),
        ("Q5_1", [31.0, -0.0], 0.0, "003c0080"),
        ("Q5_1", [31.0, 0.0], -0.0, "003c0000"),
        ("Q4_0", [1.0, 8.0], -8.0, "00bc"),
        ("Q4_0", [1.0, -8.0], 8.0, "003c"),
    ],
)
def test_the_first_of_two_signs_wins_as_in_ggml(dtype, start, rest, fields):
    x = np.tile(np.float32(start + [rest] * (32 - len(start))), (33, 1))
    assert {row.tobytes().hex()[: len(fields)] for row in apr.quantize(x, dtype).data} == {fields}


@pytest.mark.parametrize("dtype", SIMPLE_TYPES)
def test_a_block_with_no_finite_reciprocal_becomes_zeros(dtype):
    q = apr.quantize(normal(33, 32) * np.float32(1e-39), dtype)
    zeros = gguf_quantize(np.zeros((33, 32)), dtype)
    fields = 4 if dtype.endswith("_1") else 2
    np.testing.assert_array_equal(q.data[:, fields:], zeros[:, fields:])
    assert not apr.dequantize(q).any()


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
@pytest.mark.parametrize("target", FLOATS)
def test_decoding_equals_gguf_py(dtype, target):
    data = random_blocks(dtype) if target is np.float32 else bounded_blocks(dtype, 37, 768, 6e4)
    with np.errstate(invalid="ignore"):
        expected = gguf_dequantize(data, dtype).astype(target)
    assert_same_bits(apr.dequantize(apr.QuantizedTensor(data, dtype, expected.shape), target), expected)


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_an_output_larger_than_the_caches_is_the_same(offset):
    piece = apr.quantize(normal(8, 1024), "q4_0")
    q = apr.QuantizedTensor(np.tile(piece.data, (1025, 1)), "q4_0", (8200, 1024))
    memory = np.zeros(q.size + 8, np.float32)
    out = apr.dequantize(q, out=memory[offset : offset + q.size].reshape(q.shape))
    assert (out.reshape(-1, 8, 1024) == gguf_dequantize(piece.data, "Q4_0")).all()
    assert not memory[:offset].any()
    assert not memory[offset + q.size :].any()
