"""Casts, requantizing, and the faults that every conversion reports."""

import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import apr
from apr.dtypes import DTYPES
from apr.quant.arrays import dtype_of, numpy_dtype
from apr.quant.recode import recode
from tests.quant.samples import FLOATS, WRITTEN_TYPES, assert_same_bits, gguf_dequantize, normal


def cast(x, target):
    out = np.empty(x.shape, target)
    recode(x, dtype_of(x.dtype), out, dtype_of(out.dtype), shape=x.shape)
    return out


def assert_casts_as_numpy(x, target):
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32)
        x = x[np.isfinite(wide.astype(target)) | ~np.isfinite(wide)]
        assert_same_bits(cast(x, target), x.astype(np.float32).astype(target))


@pytest.mark.parametrize("source", ["F16", "BF16", "F8_E4M3", "F8_E5M2"])
@pytest.mark.parametrize("target", FLOATS)
def test_every_pattern_of_a_small_float_casts(backend, source, target):
    size = DTYPES[source].block_bytes
    assert_casts_as_numpy(np.arange(256**size, dtype=f"u{size}").view(numpy_dtype(DTYPES[source])), target)


@pytest.mark.parametrize("target", FLOATS)
def test_float32_rounds_to_nearest_even(backend, target):
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    assert_casts_as_numpy(
        np.concatenate([ties[::3], ties[1::3] + 1, ties[2::3] - 1]).view(np.float32), target
    )


def test_float64_is_rounded_only_once():
    assert cast(np.array([1 + 2**-11 + 2**-40]), np.float16) == 1 + 2**-10
    assert cast(np.array([-1 - 2**-8 - 2**-40]), ml_dtypes.bfloat16) == -1 - 2**-7
    near_ties = np.array([1.0625 + 2**-40, 1.1875 - 2**-40])
    assert apr.dequantize(apr.quantize(near_ties, "f8_e4m3")).tolist() == [1.125, 1.125]
    x = np.append(np.random.default_rng(0).standard_normal(9999), [np.nan, -np.inf, 1e-300, -0.0])
    for target in (np.float32, np.float16):
        assert_same_bits(cast(x, target), x.astype(target))


@pytest.mark.parametrize(
    ("source", "value", "target"),
    [
        (np.float32, 7e4, "F16"),
        (np.float32, -65520, "F16"),
        (ml_dtypes.bfloat16, 65536, "F16"),
        (np.float32, 3.4e38, "BF16"),
        (np.float64, 1e39, "F32"),
        (np.float64, 1e300, "BF16"),
    ],
)
def test_a_cast_that_overflows_is_refused(backend, source, value, target):
    x = np.zeros((3, 50), source)
    x[0, :2], x[1, 7], x[2, 3] = (np.inf, np.nan), value, value
    with pytest.raises(
        apr.QuantizationError, match=re.escape(f"[1, 7] is {value:g}, too large for {target}")
    ):
        cast(x, numpy_dtype(DTYPES[target]))


def test_dequantizing_past_float16_is_refused(backend):
    x = np.zeros((40, 64), np.float32)
    x[9, 40:42] = -131072 / 2, -131072
    with pytest.raises(apr.QuantizationError, match=r"\[9, 40\] is -65536, too large for F16"):
        apr.dequantize(apr.quantize(x, "q4_0"), "float16")


@pytest.mark.parametrize("dtype", WRITTEN_TYPES)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e9, -3e38])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_first_fault_is_named(backend, dtype, value, weighted):
    x = normal(2, 5, 768)
    x[1, 2, 301], x[1, 2, 600], x[1, 4, 0] = value, np.nan, np.inf
    cause = "too large for.*" if np.isfinite(value) else "and"
    message = re.escape(f"[1, 2, 301] is {value:g}, ") + f"{cause} {dtype}"
    if dtype == "MXFP4" and np.isfinite(value):  # Its scale has float32's whole range.
        message = re.escape("[1, 2, 600] is nan")
    with pytest.raises(apr.QuantizationError, match=message):
        apr.quantize(x, dtype, importance=np.zeros(768) if weighted else None)


@pytest.mark.parametrize("dtype", WRITTEN_TYPES)
def test_a_nan_is_seen_in_every_lane(backend, dtype):
    for index in range(0, 544, 7):
        x = np.zeros(768, np.float16)
        x[index] = np.nan
        with pytest.raises(apr.QuantizationError, match=rf"\[{index}\] is nan"):
            apr.quantize(x, dtype)


@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [
        ("Q8_0", 8.3e6, 1e7),
        ("Q4_0", 5.2e5, 6e5),
        ("Q4_1", -6.5e4, -7e4),
        ("Q4_K", -4e6, -4.2e6),
        ("Q6_K", 2.6e8, 2.7e8),
        ("Q2_K", -9.8e5, -1e6),
        ("Q3_K", 8.1e6, 8.4e6),
        ("IQ4_NL", 8.3e6, 8.4e6),
        ("IQ4_XS", 2.5e8, 2.7e8),
        ("TQ1_0", 6.5e4, 6.6e4),
        ("Q2_0", -6.5e4, -6.6e4),
        ("NVFP4", 2700, 2800),
        ("F8_E4M3", 450, 465),
    ],
)
def test_a_field_is_never_infinite(backend, dtype, fits, overflows):
    x = np.zeros(1024, np.float32)
    x[5] = fits
    assert apr.dequantize(apr.quantize(x, dtype))[5] == pytest.approx(fits, rel=0.01)
    x[5] = overflows
    with pytest.raises(apr.QuantizationError, match=r"\[5\]"):
        apr.quantize(x, dtype)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_threads_report_the_earliest_fault(threads):
    x = normal(600, 1024)
    x[191, 1023], x[192:, 0] = np.inf, np.nan
    with pytest.raises(apr.QuantizationError, match=r"\[191, 1023\] is inf"):
        apr.quantize(x, "q8_0", threads=threads)


def test_a_run_reports_its_place_in_the_tensor():
    x = np.float32([0] * 33 + [np.nan] * 31)
    with pytest.raises(apr.QuantizationError, match=r"\[67108864, 33\]"):
        recode(x, DTYPES["F32"], bytearray(36), DTYPES["Q4_0"], shape=(1 << 27, 64), first=1 << 32)


@pytest.mark.parametrize(
    ("source", "target"),
    [("Q8_0", "Q4_K"), ("Q6_K", "Q5_0"), ("Q5_1", "Q4_0"), ("Q1_0", "NVFP4"), ("Q4_K", "F8_E4M3")],
)
def test_requantizing_equals_quantizing_the_values(backend, source, target):
    q, importance = apr.quantize(normal(13, 768), source), np.arange(768)
    expected = apr.quantize(gguf_dequantize(q.data, source), target, importance=importance)
    np.testing.assert_array_equal(apr.quantize(q, target, importance=importance).data, expected.data)


def test_requantizing_a_damaged_block_names_it():
    q = apr.quantize(normal(2, 256), "q8_0")
    q.data[1, 34:36] = 0x00, 0x7E
    with pytest.raises(apr.QuantizationError, match=r"\[1, 32\] is nan"):
        apr.quantize(q, "q4_k")


@pytest.mark.parametrize(
    ("size", "source", "room", "target", "message"),
    [
        (128, "F32", 17, "Q4_0", "must hold 18 bytes, not 17"),
        (127, "F32", 18, "Q4_0", "not whole blocks of F32"),
        (128, "F32", 144, "Q4_K", "not whole blocks of Q4_K"),
        (128, "F32", 32, "F8_E5M2", "read but not written"),
        (128, "I32", 18, "Q4_0", "neither a floating nor a block type"),
    ],
)
def test_sizes_and_types_are_checked(size, source, room, target, message):
    with pytest.raises(ValueError, match=message):
        recode(bytes(size), DTYPES[source], bytearray(room), DTYPES[target], shape=(32,))


def test_recode_needs_no_numpy():
    code = "import sys, apr.quant.recode, apr.quant.threads; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
