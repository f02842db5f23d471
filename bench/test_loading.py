"""How fast does a model load? SmolLM2-135M's bf16 weights, on two threads, from the page cache."""

import ctypes
import subprocess
import sys

import ml_dtypes  # noqa: F401  (lets NumPy, and so safetensors, name bfloat16)
import pytest
import safetensors.numpy

import apr
from tests.hub import SMOLLM_135M, model_folder
from tests.support import ROOT, assert_same


def forget_earlier_loads():
    """A program's first load gets its pages from the system. glibc may keep them for the next one."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_the_peers_pages(path):
    """The best case for safetensors: a live block at the top of the heap stops glibc from trimming it."""
    safetensors.numpy.load_file(path)  # Freeing large blocks makes glibc put the next ones on the heap.
    tensors = safetensors.numpy.load_file(path)
    return max(tensors.values(), key=lambda array: array.ctypes.data if array.nbytes < 1 << 24 else 0)


@pytest.mark.parametrize("again", [pytest.param(False, marks=pytest.mark.quick), True])
@pytest.mark.parametrize(("key", "load"), [("load", apr.load), ("load-mmap", apr.load_mmap)])
def test_load(compare, tmp_path, key, load, again):
    theirs, ours = model_folder(SMOLLM_135M) / "model.safetensors", tmp_path / "model.apr"
    report = apr.convert(theirs, ours)
    _held = keep_the_peers_pages(theirs) if again else None
    loaded = compare(
        f"{key}-again" if again else key,
        lambda: load(ours, threads=2),
        lambda: safetensors.numpy.load_file(theirs),
        nbytes=report.size,
        setup=(lambda: None) if again else forget_earlier_loads,
    )
    expected = safetensors.numpy.load_file(theirs)
    assert_same({name: loaded[name] for name in expected}, expected)


@pytest.mark.quick
def test_import(compare):
    def start(code):
        return subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True).stdout

    # `import apr` alone defers NumPy, so a function that needs it is asked for.
    assert b"function" in compare(
        "import", lambda: start("import apr; print(apr.quantize)"), lambda: start("import numpy")
    )
