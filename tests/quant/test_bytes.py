"""CRC32, byte planes, transposition, and the choice of backend."""

import os
import subprocess
import sys
import zlib

import ml_dtypes
import numpy as np
import pytest

import apr
from apr import _kernels

NOISE = np.random.default_rng(0).integers(0, 256, 300_000, np.uint8)


def test_crc32_equals_zlib(backend):
    for size in [*range(1300), 16383, 16384, 250_001]:
        data = NOISE[size % 67 :][:size]
        assert apr.crc32(data, size * 999_983) == zlib.crc32(data, size * 999_983)


def test_crc32_takes_any_contiguous_buffer():
    data = NOISE[:96].tobytes()
    for buffer in (
        data,
        bytearray(data),
        memoryview(data),
        np.frombuffer(data, ml_dtypes.bfloat16).reshape(6, 8),
    ):
        assert apr.crc32(buffer) == zlib.crc32(data)
    assert apr.crc32(data, -1) == zlib.crc32(data, -1)
    with pytest.raises(ValueError, match="contiguous"):
        apr.crc32(NOISE[::2])
    with pytest.raises(TypeError):
        apr.crc32("text")


@pytest.mark.parametrize("size", [0, 1, 255, 65536, 299_999])
def test_two_crcs_combine(size):
    head, tail = np.split(NOISE, [len(NOISE) - size])
    assert _kernels.crc32_combine(zlib.crc32(head), zlib.crc32(tail), size) == zlib.crc32(NOISE)


def test_crcs_combine_past_four_gib():
    # From zlib.crc32, fed b"apr" and then 2**32 + 5 zero bytes, and fed the zeros alone.
    assert _kernels.crc32_combine(zlib.crc32(b"apr"), 0xB1C2A1A3, 2**32 + 5) == 0x7AB6D1DB


@pytest.mark.parametrize(
    ("width", "rotate"), [(2, 1), (4, 1), *((width, 0) for width in (2, 3, 4, 8, 16, 18, 34, 144, 1024))]
)
def test_planes_split_and_join(backend, width, rotate):
    for words in (0, 1, 15, 16, 17, 271):
        data = turned = NOISE[1 : 1 + words * width]
        if rotate:
            turned = (data.view(f"<u{width}") << 1 | data.view(f"<u{width}") >> 8 * width - 1).view(np.uint8)
        planes, joined = bytearray(len(data)), bytearray(len(data))
        _kernels.split_planes(data, planes, width, rotate)
        _kernels.join_planes(planes, joined, width, rotate)
        assert planes == turned.reshape(words, width).T.tobytes()
        assert joined == data.tobytes()


@pytest.mark.parametrize("item", [1, 2, 3, 4, 8])
@pytest.mark.parametrize(
    ("rows", "columns", "first", "count"),
    [(70, 90, 0, 90), (133, 50, 7, 21), (3, 40, 1, 39), (40, 9, 8, 1), (0, 4, 0, 4), (4, 4, 4, 0)],
)
def test_transpose_equals_numpy(backend, item, rows, columns, first, count):
    matrix = NOISE[: rows * columns * item].reshape(rows, columns, item)
    out = bytearray(count * rows * item)
    _kernels.transpose(matrix, out, rows, columns, item, first, count)
    assert out == matrix[:, first : first + count].swapaxes(0, 1).tobytes()


def test_copy_copies():
    out = bytearray(len(NOISE))
    _kernels.copy(NOISE, out)
    _kernels.copy(b"", bytearray())
    assert out == NOISE.tobytes()


@pytest.mark.parametrize(
    ("function", "room", "arguments", "message"),
    [
        (_kernels.copy, 23, (), "must hold 24 bytes, not 23"),
        (_kernels.split_planes, 25, (2, 0), "must hold 24"),
        (_kernels.split_planes, 24, (0, 0), "2 to 1024"),
        (_kernels.join_planes, 24, (5, 0), "divide 24"),
        (_kernels.join_planes, 24, (3, 1), "can be rotated"),
        (_kernels.transpose, 24, (2, 3, 4, 1, 3), "not in a matrix"),
        (_kernels.transpose, 24, (2, 3, 4, -1, 3), "not in a matrix"),
        (_kernels.transpose, 24, (2**62 + 2, 3, 4, 0, 3), "the matrix must hold"),
        (_kernels.transpose, 24, (2, 3, 4, 0, 2), "must hold 16 bytes"),
    ],
)
def test_sizes_are_checked(function, room, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(bytes(24), bytearray(room), *arguments)


def test_a_read_only_output_is_refused():
    with pytest.raises(BufferError):
        _kernels.copy(bytes(4), b"four")


def backend_under(setting):
    command = [sys.executable, "-c", "import apr; print(apr.backend())"]
    return subprocess.run(command, env={**os.environ, "APR_BACKEND": setting}, capture_output=True, text=True)


def test_the_best_backend_is_the_default_and_an_unknown_one_an_error():
    assert backend_under("").stdout.strip() == apr.backends()[-1]
    message = backend_under("mmx").stderr.splitlines()[-1]
    assert "UnsupportedError: the backend 'mmx'" in message
    assert ", ".join(apr.backends()) in message


@pytest.mark.parametrize("name", ["scalar", "avx2", "avx512", "neon"])
def test_each_backend_can_be_forced(name):
    if name not in apr.backends():
        pytest.skip(f"this CPU has no {name}, so no test here runs it")
    assert backend_under(name).stdout.strip() == name
