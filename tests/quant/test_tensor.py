import pickle

import ml_dtypes
import numpy as np
import pytest

import apr
from tests.quant.samples import gguf_dequantize, normal


@pytest.fixture
def q():
    return apr.quantize(normal(6, 4, 64), "q4_0")


def test_it_describes_itself(q):
    assert (q.dtype, q.shape, q.ndim, q.size, q.nbytes, len(q)) == ("Q4_0", (6, 4, 64), 3, 1536, 864, 6)
    assert (q.data.dtype, q.data.shape) == (np.uint8, (6, 4, 36))
    assert repr(q) == "QuantizedTensor(dtype='Q4_0', shape=(6, 4, 64), nbytes=864)"


@pytest.mark.parametrize(
    "key",
    [
        3,
        -1,
        np.int64(2),
        np.s_[1:4],
        np.s_[::-2],
        np.s_[9:],
        [5, 0, 5],
        np.array([[1], [2]]),
        np.s_[2, 1],
        np.s_[:, 3],
        ...,
        np.arange(6) > 3,
    ],
    ids=str,
)
def test_indexing_picks_the_rows_that_numpy_would(q, key):
    np.testing.assert_array_equal(np.asarray(q[key]), gguf_dequantize(q.data, "Q4_0")[key], strict=True)


@pytest.mark.parametrize(
    "key", [np.s_[0, 0, 0], np.s_[:, :, :32], np.s_[..., 0], np.s_[..., :32], np.s_[..., None]], ids=str
)
def test_indexing_never_reaches_inside_a_row(q, key):
    with pytest.raises(IndexError, match="only whole rows"):
        q[key]


def test_a_missing_row_is_an_index_error(q):
    with pytest.raises(IndexError, match="out of bounds"):
        q[[0, 6]]


def test_iteration_gives_rows(q):
    assert [row.shape for row in q] == [(4, 64)] * 6
    with pytest.raises(TypeError, match="single quantized row"):
        iter(q[0, 0])


def test_a_read_only_map_is_used_in_place(q, tmp_path):
    q.data.tofile(tmp_path / "blocks")
    mapped = np.memmap(tmp_path / "blocks", mode="r")
    for data in (mapped, memoryview(mapped)):
        view = apr.QuantizedTensor(data, "q4_0", q.shape)[2:5]
        assert np.shares_memory(view.data, mapped)
        assert not view.data.flags.writeable
        np.testing.assert_array_equal(apr.dequantize(view), gguf_dequantize(q.data[2:5], "Q4_0"))


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_asarray_takes_a_dtype(q, dtype):
    expected = gguf_dequantize(q.data, "Q4_0").astype(dtype)
    np.testing.assert_array_equal(np.asarray(q, dtype), expected, strict=True)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(q, dtype, copy=False)


def test_it_pickles(q):
    copy = pickle.loads(pickle.dumps(q))
    assert (copy.dtype, copy.shape, copy.data.tobytes()) == (q.dtype, q.shape, q.data.tobytes())


@pytest.mark.parametrize(
    ("data", "dtype", "shape", "error", "message"),
    [
        (bytes(17), "q4_0", (32,), ValueError, "takes 18 bytes, but data has 17"),
        (bytes(18), "q4_0", (2, 16), ValueError, "multiple of 32"),
        (bytes(18), "q4_0", (-1, -32), ValueError, "negative"),
        (bytes(128), "f32", (32,), ValueError, "not 'f32'"),
        (np.zeros(18, np.float32), "q4_0", (32,), TypeError, "must be uint8"),
    ],
)
def test_the_constructor_refuses(data, dtype, shape, error, message):
    with pytest.raises(error, match=message):
        apr.QuantizedTensor(data, dtype, shape)


def test_shaped_data_must_agree_with_the_shape():
    q = apr.quantize(normal(64, 128), "q4_0")
    with pytest.raises(ValueError, match=r"data of shape \(128, 36\), not \(64, 72\).*GGUF"):
        apr.QuantizedTensor(q.data, "q4_0", (128, 64))
    with pytest.raises(ValueError, match=r"not \(72, 64\)"):
        apr.QuantizedTensor(q.data.T, "q4_0", q.shape)
    for layout in [(-1,), (-1, 18), (2, 32, 72)]:
        assert np.array_equal(apr.QuantizedTensor(q.data.reshape(layout), "q4_0", q.shape).data, q.data)


def test_a_strided_buffer_is_copied(q):
    assert np.array_equal(apr.QuantizedTensor(memoryview(q.data)[::2], "q4_0", (3, 4, 64)).data, q.data[::2])
