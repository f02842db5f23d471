"""The files that a model's configs name must reach a copy of the model, or the copy is refused."""

import json
import shutil

import numpy as np
import pytest

import apr
from tests.formats.test_hub import hub as hub
from tests.tiny import decoder, write_folder

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:9e556afd\nsize 499723\n"
MODULES = {"": "custom_st.Transformer", "head": "st.models.Dense", "12_Dense": "st.models.Dense"}
MODULES |= {"3_Router": "st.models.Router", "4_Normalize": "st.models.Normalize"}
NEEDED = {
    "modules.json": json.dumps([{"path": path, "type": kind} for path, kind in MODULES.items()]),
    "head/pytorch_model.bin": "a",
    "12_Dense/model.safetensors": "b",
    "3_Router/router_config.json": "{}",
    "3_Router/query_0_Dense/pytorch_model.bin": "c",
    "custom_st.py": "from .layers import Layer\n",
    "layers.py": "from .custom_st import X\nfrom . import rotary\n",
    "rotary.py": "import torch\n",
    "tokenizer/vocab.txt": "e",
    "LICENSES/MIT.txt": "f",
}
SPARE = {"12_Dense/pytorch_model.bin": "b", "train.py": "import custom_st\n", "onnx/model.onnx": "d"}
SPARE |= {"configs/training.json": "{}", "tokenizer_data/corpus.txt": "private"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model/3_Router").mkdir(parents=True)
    return write_folder(tmp_path / "model", *decoder(), NEEDED | SPARE)


@pytest.mark.parametrize("on_hub", [False, True])
def test_modules_and_their_code_survive_a_round_trip(tmp_path, folder, hub, on_hub):
    shutil.copytree(folder, hub.repo, dirs_exist_ok=True)
    apr.convert("hf://owner/name" if on_hub else folder, tmp_path / "m.apr", sync=False)
    apr.convert(tmp_path / "m.apr", f"{tmp_path}/back/", sync=False)
    assert {path: (tmp_path / "back" / path).read_text() for path in NEEDED} == NEEDED
    assert not any((tmp_path / "back" / path).exists() for path in SPARE)


@pytest.mark.parametrize("destination", ["m.apr", "copy/"])
def test_a_module_without_its_weights_is_refused(tmp_path, folder, destination):
    (folder / "head/pytorch_model.bin").write_text(POINTER)
    with pytest.raises(apr.FormatError, match=r"head/pytorch_model\.bin is a Git LFS pointer"):
        apr.convert(folder, f"{tmp_path}/{destination}")
    (folder / "head/pytorch_model.bin").unlink()
    with pytest.raises(apr.FormatError, match="lists the module 'head', but that folder has no"):
        apr.convert(folder, f"{tmp_path}/{destination}")


def test_a_module_cannot_lie_outside_the_folder(tmp_path, folder):
    (folder / "modules.json").write_text('[{"path": "../elsewhere", "type": "Dense"}]')
    with pytest.raises(apr.FormatError, match=r"modules\.json: the path '\.\./elsewhere' must be relative"):
        apr.convert(folder, tmp_path / "m.apr")


def test_the_weights_that_the_config_names_win(tmp_path):
    config, weights = decoder()
    folder = write_folder(tmp_path / "model", config | {"transformers_weights": "ema.safetensors"}, weights)
    with pytest.raises(apr.FormatError, match=r"'ema\.safetensors', which the folder lacks"):
        apr.inspect(folder)
    apr.save({name: 2 * values for name, values in weights.items()}, folder / "ema.safetensors")
    apr.convert(folder, f"{tmp_path}/copy/", sync=False)
    assert json.loads((tmp_path / "copy/config.json").read_text()) == config
    found = apr.load(tmp_path / "copy")
    assert all(np.array_equal(found[name], 2 * weights[name]) for name in weights)
