import pickle

import gguf
import numpy as np
import pytest

import apr
from apr.tensors import ops
from apr.tensors.data import in_memory
from apr.tensors.recoded import recoded
from apr.tensors.source import Tensor

VALUES = np.random.default_rng(0).integers(-64, 64, (3, 24, 64)).astype(np.float32) / 8
MATRIX = VALUES[0]
# Each op, its inputs, NumPy's result, and whether quantized blocks stay whole.
CASES = {
    "heads": (
        ops.PermuteHeads(8),
        [MATRIX],
        MATRIX.reshape(3, 2, 4, 64).swapaxes(1, 2).reshape(24, 64),
        True,
    ),
    "rows after some": (
        ops.Regroup(2, 3, length=3, skip=6),
        [MATRIX],
        np.vstack([MATRIX[:6], MATRIX[6:].reshape(2, 3, 3, 64).swapaxes(0, 1).reshape(18, 64)]),
        True,
    ),
    "columns": (
        ops.Regroup(2, 4, length=8, axis=1),
        [MATRIX],
        MATRIX.reshape(24, 2, 4, 8).swapaxes(1, 2).reshape(24, 64),
        False,
    ),
    "transpose": (ops.Transpose(), [MATRIX], MATRIX.T, False),
    "transpose a stack": (ops.Transpose(), [VALUES], VALUES.swapaxes(1, 2), False),
    "stack": (ops.Stack(3), list(VALUES), VALUES, True),
    "join": (ops.Join((24, 5)), [MATRIX, MATRIX[:5]], np.vstack([MATRIX, MATRIX[:5]]), True),
    "join stacks": (ops.Join((7, 17), axis=1), [VALUES[:, :7], VALUES[:, 7:]], VALUES, True),
    "join columns": (ops.Join((32, 32), axis=2), [VALUES[..., :32], VALUES[..., 32:]], VALUES, True),
    "interleave rows": (ops.Join((1, 1), axis=1), [VALUES[:, ::2], VALUES[:, 1::2]], VALUES, True),
    "interleave columns": (ops.Join((1, 1), axis=1), [MATRIX[:, ::2], MATRIX[:, 1::2]], MATRIX, False),
    "reshape": (ops.Reshape((24, 64), (96, 16)), [MATRIX], MATRIX.reshape(96, 16), False),
    "squeeze": (ops.Squeeze(1), [MATRIX[:, None]], MATRIX, True),
    "add one": (ops.AddOne(), [MATRIX], MATRIX + 1, False),
}


@pytest.fixture(params=[1, 1 << 30], ids=["long runs", "short runs"])
def _both_paths(request, monkeypatch):
    monkeypatch.setattr("apr.tensors.ops.views._LONG_RUN", request.param)


def tensor_of(values, dtype="F32"):
    return recoded(Tensor("F32", values.shape, in_memory(values.tobytes())), dtype, "")


def decode(tensor):
    return recoded(tensor, "F32", "")


def values_of(tensor):
    return np.frombuffer(decode(tensor).data.read(), np.float32).reshape(tensor.shape)


@pytest.mark.usefixtures("_both_paths")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mapped", [True, False])
def test_any_range_of_a_pickled_op_and_its_inverse(case, mapped):
    op, inputs, expected, _ = CASES[case]
    assert op.source_shapes([expected.shape]) == [values.shape for values in inputs]
    tensors = [tensor_of(values) if mapped else decode(tensor_of(values, "F16")) for values in inputs]
    (result,) = op.apply(tensors, decode)
    for tensor, values in [(result, expected), *zip(op.undo([result], decode), inputs, strict=True)]:
        np.testing.assert_array_equal(values_of(tensor), values, strict=True)
        data = pickle.loads(pickle.dumps(tensor.data))
        for start, stop in np.sort(np.random.default_rng(0).integers(0, values.size + 1, (8, 2))).tolist():
            data.expect(4 * start, 4 * stop)
            with data.borrow(4 * start, 4 * stop) as piece:
                assert bytes(piece) == values.ravel()[start:stop].tobytes()


@pytest.mark.usefixtures("_both_paths")
@pytest.mark.parametrize("case", CASES)
def test_blocks_stay_quantized_unless_they_are_cut(case):
    op, inputs, expected, whole = CASES[case]
    (result,) = op.apply([tensor_of(values, "Q8_0") for values in inputs], decode)
    assert result.dtype == ("Q8_0" if whole else "F32")
    if whole:
        assert result.data.read() == gguf.quantize(expected, gguf.GGMLQuantizationType.Q8_0).tobytes()
    np.testing.assert_allclose(values_of(result), expected, atol=0.04)


def test_a_split_is_undone_from_all_its_parts():
    splits = [ops.Split(index, (2, 4), axis=1) for index in range(2)]
    parts = [split.apply([tensor_of(VALUES)], decode)[0] for split in splits]
    np.testing.assert_array_equal(
        values_of(parts[1]), VALUES.reshape(3, 4, 6, 64)[:, :, 2:].reshape(3, 16, 64)
    )
    assert splits[1].source_shapes([parts[1].shape]) == [VALUES.shape]
    np.testing.assert_array_equal(values_of(splits[0].undo(parts, decode)[0]), VALUES)


def test_tensors_of_different_types_are_stacked_as_float32():
    (stack,) = ops.Stack(2).apply([tensor_of(VALUES[0], "F16"), tensor_of(VALUES[1], "BF16")], decode)
    np.testing.assert_array_equal(values_of(stack), VALUES[:2])


def test_negative_exp():
    op = ops.NegativeExp()
    rates = op.forward(tensor_of(MATRIX, "BF16"), decode)
    np.testing.assert_allclose(values_of(rates), -np.exp(MATRIX), rtol=1e-6)
    np.testing.assert_allclose(values_of(op.backward(rates, decode)), MATRIX, atol=1e-6)
    with pytest.raises(apr.FormatError, match="A_log holds 100"):
        values_of(op.forward(tensor_of(np.float32([100])), decode))
    with pytest.raises(apr.FormatError, match="must be negative"):
        values_of(op.backward(tensor_of(np.float32([1])), decode))


def test_a_stack_is_quantized_from_its_sources_in_place(monkeypatch):
    (stack,) = ops.Stack(3).apply([tensor_of(values) for values in VALUES], decode)
    monkeypatch.setattr(stack.data, "read_into", None)
    expected = gguf.quantize(VALUES, gguf.GGMLQuantizationType.Q8_0)
    assert recoded(stack, "Q8_0", "").data.read() == expected.tobytes()
