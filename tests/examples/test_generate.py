import os
import subprocess
import sys

import pytest

import apr
from tests.hub import GRANITE_350M, SMOLLM_135M, small_model
from tests.support import ROOT


@pytest.mark.models
def test_a_chat(tmp_path):
    code = (ROOT / "examples" / "generate.py").read_text().replace(SMOLLM_135M, small_model(GRANITE_350M))
    result = subprocess.run(
        [sys.executable, "-c", code],
        input="What is the capital of France?\n",
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
    model = apr.verify(tmp_path / "smollm.apr", trust=tmp_path / "smollm.pub")
    assert {tensor.dtype for tensor in model.tensors if len(tensor.shape) == 2} == {"Q8_0"}
