"""How fast is a product with quantized weights, beside float32 and beside ggml's 8-bit arithmetic?"""

import ctypes
import functools
import subprocess

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import apr
from bench import ggml
from bench.goals import FURTHER_TYPES

COMMON_TYPES = ("Q4_0", "Q4_K", "Q8_0")
COLUMNS = 4096
LARGE = 65536  # rows: 1 GiB as float32, and 144 MiB in four bits

# A loop in Python would cost ggml more than its own work.
ROW_LOOP = """
#include <stddef.h>
typedef void dot(int, float *, size_t, const void *, size_t, const void *, size_t, int);
void each_row(dot *f, int columns, float *y, const char *w, size_t row_bytes, const void *x, size_t rows) {
    for (size_t i = 0; i < rows; i++) f(columns, y + i, 0, w + i * row_bytes, 0, x, 0, 1);
}
"""


@pytest.fixture(autouse=True)
def _one_blas_thread():
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="module")
def each_row(tmp_path_factory):
    library = tmp_path_factory.mktemp("ggml") / "each_row.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library], input=ROW_LOOP.encode(), check=True
    )
    function, pointer, size = ctypes.CDLL(str(library)).each_row, ctypes.c_void_p, ctypes.c_size_t
    function.argtypes = [pointer, ctypes.c_int, pointer, pointer, size, pointer, size]
    return function


def operands(name, inputs, outputs):
    generator = np.random.default_rng(0)
    some = apr.quantize(generator.standard_normal((4096, COLUMNS), np.float32) * 0.02, name)
    return generator.standard_normal((inputs, COLUMNS), np.float32), some[np.arange(outputs) % len(some)]


def against_numpy(compare, key, x, q):
    weights = apr.dequantize(q)
    y = compare(key, lambda: apr.linear(x, q, threads=1), lambda: x @ weights.T, nbytes=weights.nbytes)
    np.testing.assert_allclose(y, x @ weights.T, atol=1e-4)


@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=pytest.mark.quick) for name in COMMON_TYPES), *FURTHER_TYPES]
)
def test_one_row(compare, name):
    x, q = operands(name, 1, LARGE)
    against_numpy(compare, f"linear-{name}", x[0], q)


@pytest.mark.quick
@pytest.mark.parametrize("name", COMMON_TYPES)
def test_a_batch(compare, name):
    against_numpy(compare, f"linear-batch-{name}", *operands(name, 256, 4096))


@pytest.mark.quick
@pytest.mark.parametrize("name", COMMON_TYPES)
def test_one_row_against_ggml(compare, benchmark, each_row, name):
    x, q = operands(name, 1, LARGE)
    cpu, rounded_type = ggml.library("ggml-cpu"), "q8_K" if name.endswith("K") else "q8_0"
    cpu.ggml_cpu_init()
    round_row = getattr(cpu, f"quantize_row_{rounded_type}")
    round_row.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    dot = getattr(cpu, f"ggml_vec_dot_{name.lower().replace('_k', '_K')}_{rounded_type}")
    rounded, theirs = np.empty(2 * COLUMNS, np.uint8), np.empty(LARGE, np.float32)

    def peer():
        round_row(x.ctypes.data, rounded.ctypes.data, COLUMNS)
        each_row(
            dot, COLUMNS, theirs.ctypes.data, q.data.ctypes.data, q.data.shape[1], rounded.ctypes.data, LARGE
        )

    ours = compare(
        f"linear-ggml-{name}", functools.partial(apr.linear, x[0], q, threads=1), peer, nbytes=4 * q.size
    )
    exact = apr.dequantize(q[:1024]).astype(np.float64) @ x[0]
    errors = [float(np.linalg.norm(y[:1024] - exact) / np.linalg.norm(exact)) for y in (ours, theirs)]
    benchmark.extra_info.update(relative_error=errors[0], peer_relative_error=errors[1])
    assert errors[0] < 1e-6
    assert errors[1] < 0.02
