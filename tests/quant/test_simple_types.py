"""The 32-element quantizers and all decoders, against gguf-py and ggml's documented edge cases."""

import numpy as np
import pytest

import apr
from tests.quant.samples import (
    BLOCK_TYPES,
    FLOATS,
    SIMPLE_TYPES,
    assert_same_bits,
    awkward,
    gguf_dequantize,
    gguf_quantize,
    normal,
    random_blocks,
)

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("dtype", SIMPLE_TYPES)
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
    data = random_blocks(dtype)
    if target is np.float16:
        data[:, 1::2] &= 0x8F  # small scales, so that nothing overflows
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
