"""Against ggml itself, also on real weights."""

import numpy as np
import pytest

import apr
from apr.dtypes import DTYPES
from bench import ggml, weights
from tests.hub import GPT2, SMOLLM_135M
from tests.quant.samples import (
    BLOCK_TYPES,
    CODEBOOK_TYPES,
    ROUNDED_TYPES,
    SEARCHES,
    assert_same_bits,
    awkward,
    random_blocks,
)

pytestmark = pytest.mark.models


@pytest.mark.parametrize("dtype", ROUNDED_TYPES)
def test_rounded_types_have_ggmls_bytes(backend, dtype):
    zeros = np.random.default_rng(0).choice(np.float32([0.0, -0.0, 1.0]), (64, 1280), p=[0.49, 0.49, 0.02])
    real = dict(weights.matrices(SMOLLM_135M, "layers.11."))
    # Greatest magnitudes at and just below each point where a one-byte scale steps up.
    steps = np.float32(np.outer(2.0 ** np.arange(-14, 6), [1, *(6 + 6 * np.arange(16) / 16)]) / 2).view(
        np.int32
    )
    peaks = (steps.reshape(-1, 1) - np.arange(8, dtype=np.int32)).view(np.float32).reshape(-1, 1)
    edges = peaks * np.tile(np.float32(np.arange(-24, 25)[:32] / 24), 8)
    for x in (awkward(), zeros, -zeros, edges, *(matrix.reshape(-1, 256) for matrix in real.values())):
        np.testing.assert_array_equal(apr.quantize(x, dtype).data, ggml.quantize(x, dtype))


@pytest.mark.parametrize("dtype", [*BLOCK_TYPES, "F8_E4M3"])
def test_decoders_have_ggmls_bits(backend, dtype):
    data = random_blocks(dtype, rows=600)
    assert_same_bits(
        apr.dequantize(apr.QuantizedTensor(data, dtype, (600, 768))), ggml.dequantize(data, dtype)
    )


@pytest.mark.parametrize("model", [GPT2, SMOLLM_135M])
@pytest.mark.parametrize(("dtype", "weighted"), [each for each in SEARCHES if each[0] not in CODEBOOK_TYPES])
def test_error_is_below_ggmls_on_every_tensor(model, dtype, weighted):
    importances = weights.importances(model) if weighted else {}
    ratios = {}
    for name, matrix in weights.matrices(model):
        if weighted and name not in importances:
            continue
        x, importance = matrix[:8192], importances.get(name)  # ggml is slow on a whole vocabulary
        if DTYPES[dtype].block_length == 256:
            x, importance = weights.in_super_blocks(x, importance)
        ours, theirs = apr.quantize(x, dtype, importance=importance).data, ggml.quantize(x, dtype, importance)
        ratios[name] = weights.error_ratios(x, ours, theirs, dtype, importance)
    assert len(ratios) >= 48
    assert {name: ratio for name, ratio in ratios.items() if ratio.max() > 1} == {}
    assert np.mean(list(ratios.values()), axis=0).max() < 0.99
