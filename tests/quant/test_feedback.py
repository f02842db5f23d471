"""Error feedback inside a block, against the loss that it is meant to lower."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize

import apr
from apr import _kernels
from apr.dtypes import DTYPES
from apr.quant.recode import recode

SEARCHED = [name for name, dtype in DTYPES.items() if dtype.weighted]


def problem(length, rows):
    """Weights, correlated inputs, and GPTQ's importance, order and shares for those."""
    random = np.random.default_rng(0)
    inputs = random.normal(size=(1000, length // 4)) @ random.normal(size=(length // 4, length))
    inputs = inputs / inputs.std() + 0.3 * random.normal(size=inputs.shape)
    order = np.arange(length) ^ (0b10110101 % length)  # This keeps every aligned run together.
    upper = np.linalg.cholesky(np.linalg.inv((inputs.T @ inputs)[np.ix_(order, order)])).T
    shares = np.triu(-upper / upper.diagonal()[:, None], 1)[np.ix_(order, order)]
    feedback = order.astype(np.uint8), np.ascontiguousarray(shares, np.float32)
    weights = random.normal(size=(rows, length)).astype(np.float32)
    return weights, inputs, (upper.diagonal()[order] ** -2).astype(np.float32), feedback


def encode(weights, name, **options):
    blocks = np.empty((len(weights), DTYPES[name].block_bytes), np.uint8)
    recode(weights, DTYPES["F32"], blocks, DTYPES[name], shape=weights.shape, **options)
    return blocks


@pytest.mark.parametrize("name", SEARCHED)
def test_feedback_lowers_the_error_of_the_outputs(name):
    weights, inputs, importance, feedback = problem(DTYPES[name].block_length, 64)

    def loss(**options):
        decoded = dequantize(encode(weights, name, **options), GGMLQuantizationType[name])
        return np.square(inputs @ (decoded - weights).T).sum()

    plain = loss(importance=np.square(inputs).sum(0).astype(np.float32))
    assert loss(importance=importance, feedback=feedback) < 0.6 * plain


@pytest.mark.parametrize("name", SEARCHED)
def test_the_bytes_depend_on_neither_threads_nor_backend(name):
    length = DTYPES[name].block_length
    weights, _, importance, feedback = problem(length, 70_000 // length)
    expected, best = encode(weights, name, importance=importance, feedback=feedback, threads=3), apr.backend()
    assert np.array_equal(encode(weights, name, importance=importance, feedback=feedback), expected)
    try:
        for backend in apr.backends():
            _kernels.use_backend(backend)
            found = encode(weights[-19:], name, importance=importance, feedback=feedback)
            assert np.array_equal(found, expected[-19:]), backend
    finally:
        _kernels.use_backend(best)


def test_feedback_of_the_wrong_size_or_not_finite_is_refused():
    weights, _, importance, (order, shares) = problem(32, 2)
    for options in (
        {"feedback": (order, shares)},
        {"importance": importance, "feedback": (order[1:], shares)},
        {"importance": importance, "feedback": (order, shares[1:])},
        {"importance": importance, "feedback": (order, shares * np.float32("nan"))},
    ):
        with pytest.raises(ValueError, match="feedback"):
            encode(weights, "Q4_0", **options)
