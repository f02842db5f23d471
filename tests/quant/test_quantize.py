"""The arguments of quantize and dequantize."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import apr
from tests.quant.samples import gguf_dequantize, gguf_quantize, normal

VIEWS = {
    "fortran": np.asfortranarray,
    "transposed": lambda x: x.T,
    "every other row": lambda x: x[::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], (3, 5, x.shape[1])),
    "big-endian": lambda x: x.astype(">f4"),
    "big-endian half": lambda x: x.astype(">f2"),
    "strided bfloat16": lambda x: x.astype(ml_dtypes.bfloat16)[:, ::2],
    "one long row": lambda x: x.reshape(-1)[::-1],
    "three axes": lambda x: x.reshape(2, -1, 64)[:, ::-1],
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape),
    "fp8": lambda x: x.astype(ml_dtypes.float8_e4m3fn),
}


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr("apr.quant.quantize._SLAB", 1024)


@pytest.mark.parametrize("view", VIEWS)
def test_any_layout_gives_the_bytes_of_its_c_order_copy(small_slabs, view):
    x = VIEWS[view](normal(96, 192))
    plain, importance = np.ascontiguousarray(x, np.float32), np.arange(x.shape[-1]) % 11
    np.testing.assert_array_equal(apr.quantize(x, "q5_0").data, gguf_quantize(plain, "Q5_0"))
    weighted = [apr.quantize(each, "q4_1", importance=importance).data for each in (x, plain)]
    np.testing.assert_array_equal(*weighted)


def test_a_fault_in_a_strided_array_has_its_own_index(small_slabs):
    x = normal(64, 96)
    x[33, 70] = np.nan
    with pytest.raises(apr.QuantizationError, match=r"\[70, 33\]"):
        apr.quantize(x.T, "q8_0")


def test_a_strided_array_is_never_copied_whole():
    x = np.broadcast_to(normal(1024), (16384, 1024))
    tracemalloc.start()
    q = apr.quantize(x, "q4_0")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - q.nbytes < x.nbytes / 4


@pytest.mark.parametrize("shape", [(0,), (0, 32), (2, 0), (3, 0, 64)])
def test_empty_arrays_keep_their_shape(shape):
    assert apr.dequantize(apr.quantize(np.zeros(shape, ">f4"), "q4_0")).shape == shape
    assert apr.dequantize(apr.quantize(np.zeros(shape), "q4_0")).shape == shape


def test_out_is_filled_and_returned():
    x = normal(3, 64)
    expected = gguf_quantize(x, "Q8_0")
    data = np.empty_like(expected)
    q = apr.quantize(x, "q8_0", out=data)
    assert q.data is data
    data[:] = 0
    assert apr.quantize(x, "Q8_0", out=q) is q
    np.testing.assert_array_equal(data, expected)
    out = np.empty(x.shape, np.float16)
    assert apr.dequantize(q, out=out) is out
    np.testing.assert_array_equal(out, gguf_dequantize(expected, "Q8_0").astype(np.float16))


@pytest.mark.parametrize(
    ("x", "dtype", "options", "error", "message"),
    [
        (normal(64, 172), "q8_0", {}, ValueError, r"multiple of 32, but the shape is \(64, 172\)"),
        (np.float32(1), "q8_0", {}, ValueError, r"the shape is \(\)"),
        (normal(32), "q4_k_m", {}, ValueError, "one of .*Q4_0, .*Q6_K, .* not 'q4_k_m'"),
        (normal(256), "q8_k", {}, ValueError, "not 'q8_k'"),
        (normal(32), np.int8, {}, TypeError, "named by a string"),
        (np.arange(32), "q4_0", {}, TypeError, "only floating arrays"),
        (np.full(32, "a"), "q4_0", {}, TypeError, "<U1 are not supported"),
        (normal(32), "q4_0", {"threads": 0}, ValueError, "at least 1"),
        (normal(32), "q4_0", {"out": bytearray(18)}, TypeError, "must be an array"),
        (normal(32), "q4_0", {"out": np.empty(19, np.uint8)}, ValueError, r"of shape \(18,\)"),
        (normal(32), "q4_0", {"out": np.empty(36, np.uint8)[::2]}, ValueError, "C-contiguous"),
        (normal(32), "q4_0", {"out": np.frombuffer(bytes(18), np.uint8)}, ValueError, "writable"),
        (
            normal(32),
            "q4_0",
            {"out": apr.QuantizedTensor(bytearray(18), "iq4_nl", [32])},
            ValueError,
            "IQ4_NL",
        ),
    ],
)
def test_quantize_refuses(x, dtype, options, error, message):
    with pytest.raises(error, match=message):
        apr.quantize(x, dtype, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float64"}, "float32, float16 or bfloat16"),
        ({"out": np.empty(32)}, "must be float32"),
        ({"out": np.empty(32, ">f4")}, "must be float32"),
        ({"out": np.empty((1, 32), np.float32)}, r"of shape \(32,\)"),
        ({"dtype": "float16", "out": np.empty(32, np.float32)}, "must be float16"),
    ],
)
def test_dequantize_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        apr.dequantize(apr.quantize(normal(32), "q4_0"), **options)


def test_dequantize_refuses_an_array():
    with pytest.raises(TypeError, match="not ndarray"):
        apr.dequantize(normal(32))


def test_an_output_that_overlaps_the_input_is_refused():
    x = normal(32)
    blocks = x.view(np.uint8)[100:118]
    for view in (x, x[::-1]):
        with pytest.raises(ValueError, match="overlaps"):
            apr.quantize(view, "q4_0", out=blocks)
    with pytest.raises(ValueError, match="overlaps"):
        apr.dequantize(apr.QuantizedTensor(blocks, "q4_0", x.shape), out=x)
    np.testing.assert_array_equal(x, normal(32))


@pytest.mark.slow
def test_elements_past_two_to_the_31_are_reached():
    x = np.zeros((2**21 + 1, 1024), np.float16)  # pages that are never written take no memory
    x[-1] = normal(1024)
    q = apr.quantize(x, "q4_0")
    np.testing.assert_array_equal(q.data[-2:], gguf_quantize(x[-2:], "Q4_0"))
    x[-1, 5] = np.inf
    with pytest.raises(apr.QuantizationError, match=r"\[2097152, 5\]"):
        apr.quantize(x, "q4_0", out=q)


@pytest.mark.parametrize("importance", [np.full(64, 1j), ["1"] * 64, [None] * 64])
def test_importance_must_be_real(importance):
    with pytest.raises(TypeError, match="importance must hold real numbers"):
        apr.quantize(normal(2, 64), "q4_0", importance=importance)


def test_out_may_lie_on_the_importance():
    x, out = normal(512, 64), np.zeros((512, 36), np.uint8)
    importance = out.reshape(-1)[:256].view(np.float32)
    importance[:] = np.arange(64)
    expected = apr.quantize(x, "q4_0", importance=importance)
    apr.quantize(x, "q4_0", importance=importance, out=out, threads=1)
    assert np.array_equal(out, expected.data)
