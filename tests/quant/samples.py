"""Inputs for the quantizers, and gguf-py as an oracle."""

import gguf
import ml_dtypes
import numpy as np

from apr.dtypes import DTYPES

SIMPLE_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
K_TYPES = ("Q4_K", "Q5_K", "Q6_K")
WEIGHTED_TYPES = (*SIMPLE_TYPES[:4], *K_TYPES)
BLOCK_TYPES = tuple(name for name, dtype in DTYPES.items() if dtype.quantized)
FLOATS = (np.float32, np.float16, ml_dtypes.bfloat16)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def awkward():
    """Rows that part implementations: 16-bit values, ties in rounding and between signs, tiny scales."""
    rng = np.random.default_rng(1)
    x = normal(64, 1056)
    halves = rng.integers(-16, 17, x.shape) / 2
    near_ties = np.nextafter(np.float32(rng.integers(-127, 127, x.shape) + 0.5), np.float32(halves * 100))
    near_ties[:, ::32] = 127
    near_ties[:, 1::32] = np.nextafter(np.float32(0.5), np.float32(0))
    kinds = [
        x,
        *(x.astype(dtype) for dtype in FLOATS[1:]),
        halves,
        near_ties,
        x * 1e-6,
        x * 1e-30,
        abs(x) + 3,
    ]
    return np.concatenate([*kinds, np.full((1, 1056), -2.5), np.zeros((1, 1056))], dtype=np.float32)


def random_blocks(dtype, rows=37):
    """Any bytes are valid blocks, except that some hold infinite or NaN scales."""
    return np.random.default_rng(2).integers(0, 256, (rows, DTYPES[dtype].nbytes([768])), np.uint8)


def gguf_quantize(x, dtype):
    return gguf.quantize(x.astype(np.float32), gguf.GGMLQuantizationType[dtype])


def gguf_dequantize(data, dtype):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, gguf.GGMLQuantizationType[dtype])


def assert_same_bits(found, expected):
    """Equal, also in the sign of zero. NaNs only have to be in the same places."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        numbers = ~np.isnan(expected)
        assert np.array_equal(~np.isnan(found), numbers)
    bits = f"u{found.itemsize}"
    np.testing.assert_array_equal(found.view(bits)[numbers], expected.view(bits)[numbers])
