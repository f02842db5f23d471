"""The tables of types, and the check of stored values."""

import ml_dtypes
import numpy as np
import pytest

import apr
from apr import _kernels
from apr.dtypes import DTYPES
from apr.quant.arrays import numpy_dtype
from apr.quant.recode import check_values
from tests.quant.samples import BLOCK_TYPES, gguf_dequantize, random_blocks


def test_the_tables_in_c_and_in_python_agree():
    expected = {
        name: (
            dtype.ggml_id,
            dtype.block_length,
            dtype.block_bytes,
            dtype.encodable or name in ("F32", "F16", "BF16"),
        )
        for name, dtype in DTYPES.items()
        if dtype.floating or dtype.quantized
    }
    assert _kernels.types() == expected


@pytest.mark.parametrize("name", [name for name, dtype in DTYPES.items() if dtype.floating or name[0] == "C"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_the_first_value_that_is_not_finite_is_named(backend, name, value):
    dtype = numpy_dtype(DTYPES[name])
    largest = ml_dtypes.finfo(dtype).max
    x = np.resize(np.array([largest, -largest, 0, 1], dtype), 3000)
    check_values(x, name)
    for index in (2999, 2048, 1023, 0):
        x[index] = complex(1, value) if name[0] == "C" else value
        with pytest.raises(apr.QuantizationError, match=f"{name} element {index + 7} is NaN or infinite"):
            check_values(x, DTYPES[name], first=7)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_block_is_refused_if_and_only_if_a_scale_is_not_finite(backend, name):
    blocks = random_blocks(name, rows=300).reshape(-1, DTYPES[name].block_bytes)
    if name == "MXFP4":  # The 4-bit floats' scales have codes for NaN, which ggml decodes as numbers.
        is_bad = blocks[:, 0] == 0xFF
    elif name == "NVFP4":
        is_bad = (blocks[:, :4] & 0x7F == 0x7F).any(axis=1)
    else:
        is_bad = ~np.isfinite(gguf_dequantize(blocks, name)).all(axis=1)
    assert is_bad.any()
    check_values(blocks[~is_bad], name)
    start = 0
    for index in np.flatnonzero(is_bad):
        with pytest.raises(apr.QuantizationError, match=f"{name} block {index} has a scale"):
            check_values(blocks[start:], name, first=start * DTYPES[name].block_length)
        start = int(index) + 1


@pytest.mark.parametrize("name", ["I32", "BOOL", "Q8_K"])
def test_integers_and_unknown_types_pass(name):
    assert check_values(b"\xff" * 292, name) is None


def test_part_of_a_block_is_a_wrong_argument():
    with pytest.raises(ValueError, match="not whole blocks of Q4_0"):
        check_values(bytes(17), "Q4_0")
