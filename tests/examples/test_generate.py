import os
import subprocess
import sys

import pytest

import apr
from tests.support import ROOT


@pytest.mark.models
def test_a_chat(tmp_path):
    result = subprocess.run(
        [sys.executable, ROOT / "examples" / "generate.py"],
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
