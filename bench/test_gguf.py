"""How fast does a GGUF file open?"""

import gguf
import pytest

import apr
from tests.hub import GPT2, model_folder


@pytest.mark.quick
def test_open(compare, tmp_path):
    path = tmp_path / "model.gguf"
    apr.convert(model_folder(GPT2), path, quantize="q8_0", sync=False)

    def names():
        with apr.open(path) as reader:
            return list(reader)

    expected = []

    def peer():
        expected[:] = [tensor.name for tensor in gguf.GGUFReader(path).tensors]

    assert compare("open-gguf", names, peer, rounds=3) == expected
