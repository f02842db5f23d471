import pickle

import numpy as np
import pytest

from apr.tensors.data import in_memory
from apr.tensors.ops import Transposer, deinterleaved, interleaved
from apr.tensors.recoded import recoded
from apr.tensors.source import Tensor

VALUES = np.arange(24 * 40, dtype=np.float32).reshape(24, 40)
STEPS = {
    "interleaved": (lambda tensor: interleaved(tensor, 8), VALUES.reshape(3, 2, 4, 40).swapaxes(1, 2)),
    "deinterleaved": (lambda tensor: deinterleaved(tensor, 8), VALUES.reshape(3, 4, 2, 40).swapaxes(1, 2)),
    "transposed": (Transposer(), VALUES.T),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("mapped", [True, False])
def test_any_range_of_a_pickled_step(step, mapped):
    transform, expected = STEPS[step]
    halves = Tensor("F16", VALUES.shape, in_memory(VALUES.astype(np.float16).tobytes()))
    tensor = (
        Tensor("F32", VALUES.shape, in_memory(VALUES.tobytes())) if mapped else recoded(halves, "F32", "")
    )
    data = transform(tensor).data
    assert data.read() == expected.tobytes()
    data = pickle.loads(pickle.dumps(data))
    for start, stop in np.sort(np.random.default_rng(0).integers(0, VALUES.size + 1, (50, 2))).tolist():
        with data.borrow(4 * start, 4 * stop) as piece:
            assert bytes(piece) == expected.ravel()[start:stop].tobytes()
