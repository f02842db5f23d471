"""How fast does a model load? SmolLM2-135M's bf16 weights, on two threads, from the page cache."""

import subprocess
import sys

import ml_dtypes  # noqa: F401  (lets NumPy, and so safetensors, name bfloat16)
import pytest
import safetensors.numpy

import apr
from bench.heap import beside_safetensors, first_and_repeated
from tests.hub import SMOLLM_135M, model_folder
from tests.support import ROOT, assert_same


@first_and_repeated
@pytest.mark.parametrize(("key", "load"), [("load", apr.load), ("load-mmap", apr.load_mmap)])
def test_load(compare, tmp_path, key, load, again):
    theirs, ours = model_folder(SMOLLM_135M) / "model.safetensors", tmp_path / "model.apr"
    apr.convert(theirs, ours)
    loaded = beside_safetensors(compare, key, lambda: load(ours, threads=2), theirs, again=again)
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
