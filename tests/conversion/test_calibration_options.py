"""What calibration decides before it runs a model, and so without torch."""

import os
import subprocess
import sys

import numpy as np
import pytest

import apr

MODEL = {"weight": np.ones((4, 256), np.float32)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": ["text"]}, "needs quantize"),
        ({"quantize": "q4_k", "calibration_tokens": 512}, "needs a text"),
        ({"quantize": "q4_k", "calibration": ["text"], "calibration_tokens": 0.5}, "positive whole number"),
        ({"quantize": "q4_k", "calibration": ["text"], "imatrix": "imatrix.gguf"}, "only one of them"),
        ({"quantize": "q4_k", "calibration": ["text"], "password": "secret"}, "and then encrypt"),
        ({"quantize": "f16", "calibration": ["text"]}, "no tensor gets a type"),
    ],
)
def test_contradictions_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        apr.save(MODEL, tmp_path / "m.apr", **options)
    assert not os.listdir(tmp_path)


def test_a_dry_run_imports_no_torch_and_wants_no_importance_matrix(tmp_path):
    apr.save(MODEL, tmp_path / "m.apr")
    (tmp_path / "text.txt").touch()
    arguments = ["convert", "m.apr", "q.gguf", "-q", "iq1_s", "--calibrate", "text.txt", "--dry-run"]
    command = [sys.executable, "-X", "importtime", "-m", "apr", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "IQ1_S" in result.stdout
    assert "importance" not in result.stdout
    assert "| torch" not in " ".join(result.stderr.split())
    assert sorted(os.listdir(tmp_path)) == ["m.apr", "text.txt"]


def test_a_size_that_needs_no_rounding_says_so(tmp_path):
    model = {"w": np.random.default_rng(0).standard_normal((64, 256)).astype(np.float16)}
    report = apr.save(model, tmp_path / "m.apr", target_size="1GB", calibration=["text"])
    assert "not calibrated, since nothing needs rounding" in report.notes
