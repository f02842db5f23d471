"""Inputs for the quantizers, and gguf-py as an oracle."""

import hashlib

import gguf
import ml_dtypes
import numpy as np

from apr.dtypes import DTYPES

SIMPLE_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
CODEBOOK_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
BLOCK_TYPES = tuple(name for name, dtype in DTYPES.items() if dtype.quantized)
WRITTEN_TYPES = tuple(name for name, dtype in DTYPES.items() if dtype.encodable)
WEIGHTED_TYPES = tuple(name for name in WRITTEN_TYPES if DTYPES[name].weighted)
# Without importance, a type is either rounded as ggml rounds it, or searched.
ROUNDED_TYPES = tuple(name for name in WRITTEN_TYPES if name in SIMPLE_TYPES or name not in WEIGHTED_TYPES)
SEARCHED_TYPES = tuple(name for name in WRITTEN_TYPES if name not in ROUNDED_TYPES)
SEARCHES = [(name, False) for name in SEARCHED_TYPES] + [(name, True) for name in WEIGHTED_TYPES]
FLOATS = (np.float32, np.float16, ml_dtypes.bfloat16)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def awkward():
    """Rows that part implementations: 16-bit values, ties in rounding and between signs, tiny scales."""
    rng = np.random.default_rng(1)
    x = normal(64, 1280)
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
    return np.concatenate([*kinds, np.full((1, 1280), -2.5), np.zeros((1, 1280))], dtype=np.float32)


def fixed_noise():
    """Weights with outliers, and importance. They come from SHAKE: NumPy's random streams may change."""
    noise = np.frombuffer(hashlib.shake_128(b"apr").digest(3 * 91 * 768), np.int8).reshape(3, 91, 768)
    x = (noise.sum(axis=0) * (1 + 9 * (noise[0] == 0)) / 4096).astype(ml_dtypes.bfloat16)
    return x, np.square(noise[1, 0], dtype=np.float32)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def random_blocks(dtype, rows=37):
    """Any bytes are valid blocks, except that some hold infinite or NaN scales."""
    return np.random.default_rng(2).integers(0, 256, (rows, DTYPES[dtype].nbytes([768])), np.uint8)


def bounded_blocks(dtype, rows, columns, limit):
    """Random blocks whose values are all below `limit`."""
    layout = DTYPES[dtype]
    count = rows * columns // layout.block_length
    blocks = np.random.default_rng(1).integers(0, 256, (4 * count + 64, layout.block_bytes), np.uint8)
    peaks = abs(gguf_dequantize(blocks, dtype)).max(axis=1)
    return np.resize(blocks[peaks < limit], (rows, layout.nbytes([columns])))


def gguf_quantize(x, dtype):
    return gguf.quantize(x.astype(np.float32), gguf.GGMLQuantizationType[dtype])


def gguf_dequantize(data, dtype):
    """gguf-py's values. It lacks three types, which test_ggml.py checks against ggml itself."""
    with np.errstate(all="ignore"):
        if dtype == "F8_E4M3":
            return data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        if dtype in ("Q1_0", "Q2_0"):
            blocks = data.reshape(-1, 18)
            bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
            levels = 2 * bits - 1 if dtype == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
            return (levels * blocks[:, :2].copy().view(np.float16)).reshape(*data.shape[:-1], -1)
        return gguf.dequantize(data, gguf.GGMLQuantizationType[dtype])


def assert_same_bits(found, expected):
    """Equal, also in the sign of zero. NaNs only have to be in the same places."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        numbers = ~np.isnan(expected)
        assert np.array_equal(~np.isnan(found), numbers)
    bits = f"u{found.itemsize}"
    np.testing.assert_array_equal(found.view(bits)[numbers], expected.view(bits)[numbers])
