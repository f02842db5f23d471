"""Against ggml itself, also on real weights."""

import numpy as np
import pytest

import apr
from bench import ggml, weights
from tests.hub import GPT2, SMOLLM_135M
from tests.quant.samples import (
    BLOCK_TYPES,
    K_TYPES,
    SIMPLE_TYPES,
    WEIGHTED_TYPES,
    assert_same_bits,
    awkward,
    random_blocks,
)

pytestmark = pytest.mark.models


@pytest.mark.parametrize("dtype", SIMPLE_TYPES)
def test_simple_types_have_ggmls_bytes(backend, dtype):
    zeros = np.random.default_rng(0).choice(np.float32([0.0, -0.0, 1.0]), (64, 1056), p=[0.49, 0.49, 0.02])
    real = dict(weights.matrices(SMOLLM_135M, "layers.11."))
    for x in (awkward(), zeros, -zeros, *real.values()):
        np.testing.assert_array_equal(apr.quantize(x, dtype).data, ggml.quantize(x, dtype))


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_decoders_have_ggmls_bits(backend, dtype):
    data = random_blocks(dtype, rows=600)
    assert_same_bits(
        apr.dequantize(apr.QuantizedTensor(data, dtype, (600, 768))), ggml.dequantize(data, dtype)
    )


@pytest.mark.parametrize("model", [GPT2, SMOLLM_135M])
@pytest.mark.parametrize(
    ("dtype", "weighted"), [(each, False) for each in K_TYPES] + [(each, True) for each in WEIGHTED_TYPES]
)
def test_error_is_below_ggmls_on_every_tensor(model, dtype, weighted):
    importances = weights.importances(model) if weighted else {}
    ratios = {}
    for name, matrix in weights.matrices(model):
        if weighted and name not in importances:
            continue
        x, importance = matrix[:8192], importances.get(name)  # ggml is slow on a whole vocabulary
        if dtype in K_TYPES:
            x, importance = weights.in_super_blocks(x, importance)
        ours, theirs = apr.quantize(x, dtype, importance=importance).data, ggml.quantize(x, dtype, importance)
        ratios[name] = weights.error_ratios(x, ours, theirs, dtype, importance)
    assert len(ratios) >= 48
    assert {name: ratio for name, ratio in ratios.items() if ratio.max() > 1} == {}
    assert np.mean(list(ratios.values()), axis=0).max() < 0.99
