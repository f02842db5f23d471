"""What are the machine's limits? Nothing that must read, store or write its bytes can go faster."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

MIB = 1 << 20

STREAMING_STORES = """
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
void fill(char *to, size_t size) {
    for (size_t at = 0; at < size; at += 16) _mm_stream_si128((__m128i *)(to + at), _mm_set1_epi8(7));
    _mm_sfence();
}
#else
void fill(char *to, size_t size) { memset(to, 7, size); }
#endif
"""


@pytest.fixture
def limit(benchmark):
    def measure(name, function, nbytes, setup=None, rounds=15):
        benchmark.group = "machine"
        result = benchmark.pedantic(function, setup=setup, rounds=rounds)
        benchmark.extra_info.update(limit=name, bytes_per_second=nbytes / benchmark.stats.stats.min)
        return result

    return measure


@pytest.mark.parametrize(("name", "threads"), [("read", 1), ("read, two threads", 2)])
def test_read(limit, name, threads):
    """NumPy's maximum of integers is vectorised, and does next to nothing but read."""
    data = np.arange(64 * MIB, dtype=np.uint32)
    with ThreadPoolExecutor(threads) as pool:
        assert limit(name, lambda: max(pool.map(np.max, np.split(data, threads))), data.nbytes) == data[-1]


def test_non_temporal_stores(limit, tmp_path):
    compiler = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "fill.so"]
    subprocess.run(compiler, input=STREAMING_STORES, text=True, check=True)
    fill, data = ctypes.CDLL(tmp_path / "fill.so").fill, np.ones(256 * MIB, np.uint8)
    limit("non-temporal store", lambda: fill(data.ctypes, ctypes.c_size_t(data.size)), data.size)
    assert (data == 7).all()


def test_write(limit, tmp_path):
    path, piece, count = tmp_path / "file", np.random.default_rng(0).bytes(MIB), 256

    def write():
        with path.open("wb", buffering=0) as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, count * MIB)
            return sum(file.write(piece) for _ in range(count))

    assert (
        limit("write()", write, count * MIB, setup=lambda: path.unlink(missing_ok=True), rounds=7)
        == count * MIB
    )
    path.unlink()
