"""A model that is written over another leaves none of the old one's files in force."""

import json
import os
import stat
from pathlib import Path

import pytest

import apr
from tests.decoders import save_decoder
from tests.support import assert_same, posix_only, weights

OLD, NEW = {"old": weights(4, 8)}, {"new": weights(8, 8), "other": weights(8, 8, seed=1)}
MODULES = [{"path": ""}, {"path": "1_Pooling"}, {"path": "dense"}]
DESCRIPTION = {
    *("config.json", "generation_config.json", "quantize_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer.model", "added_tokens.json", "chat_template.jinja", "metadata.gguf"),
    *("additional_chat_templates/tools.jinja", "modules.json", "sentence_bert_config.json"),
    *("1_Pooling/config.json", "dense/config.json", "dense/model.safetensors"),
}
ADAPTER = {"adapter_config.json", "adapter_model.safetensors"}
OTHER_FORMATS = {
    "pytorch_model-00001-of-00001.bin",
    "pytorch_model.bin.index.json",
    *("onnx/model.onnx", "onnx/model_O2.onnx_data_1", "model.onnx.data"),
    "params.json",
    "consolidated.safetensors",
}
USERS = {
    *("README.md", "LICENSE", "notes.txt", "config_backup.json", "tokenizer_notes.md", "vocabulary.csv"),
    *("model.gguf", "model.best.safetensors", "1_data/config.json", "checkpoint-5/model.safetensors"),
    *("dense/notes.txt", ".git/config", "model.onnx.bak", "onnx/model.onnx.bak"),
    *("model.20260115.safetensors", "model.safetensors.20260115"),
}


def listing(folder="m"):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if not path.is_dir()}


def fill(paths):
    for path in map(Path("m").joinpath, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(MODULES if path.name == "modules.json" else {}))


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def old_model():
    apr.save(OLD, "m/")
    fill(DESCRIPTION | ADAPTER | OTHER_FORMATS | USERS)


@pytest.mark.usefixtures("old_model")
@pytest.mark.parametrize(
    ("model", "files"),
    [(OLD, {"config.json": "{}"}), (NEW, {}), ({"old": weights(2)}, {}), (OLD | {"h.0.w": weights(2)}, {})],
    ids=["with a config", "other names", "other shapes", "other layers"],
)
def test_only_the_new_model_and_the_users_files_remain(model, files):
    report = apr.save(model, "m/", files=files)
    assert listing() == {"model.safetensors", *files, *USERS}
    assert not os.path.exists("m/1_Pooling")
    assert "chat_template.jinja" in report.notes[-1]
    assert_same(apr.load("m"), model)


@pytest.mark.usefixtures("old_model")
def test_new_values_for_the_same_tensors_keep_the_config_but_not_the_adapter():
    apr.save({"old": weights(4, 8, seed=2), "tied": weights(4, 8, seed=2)}, "m/")
    assert listing() == {"model.safetensors", *DESCRIPTION, *OTHER_FORMATS, *USERS}


def test_a_tokenizer_that_waits_for_its_model_stays():
    fill(["tokenizer.json"])
    apr.save(NEW, "m/", files={"config.json": "{}"})
    assert "tokenizer.json" in listing()


def test_in_place_the_original_weights_stay():
    apr.save(OLD, "m/", files={"config.json": "{}"})
    fill(["tf_model.h5", "params.json"])
    apr.convert("m", "m/", dtype="f16")
    assert listing() == {"model.safetensors", "config.json", "tf_model.h5", "params.json"}


@posix_only
def test_nothing_outside_the_folder_is_removed():
    apr.save(OLD, "m/", files={"config.json": "{}"})
    apr.save(OLD, "outside/", files={"config.json": "{}"})
    os.symlink("../outside", "m/linked")
    Path("m/modules.json").write_text(json.dumps([{"path": "linked"}, {"path": "../outside"}]))
    apr.save(NEW, "m/", files={"config.json": "{}"})
    assert listing("outside") == {"model.safetensors", "config.json"}


@pytest.mark.usefixtures("old_model")
def test_a_failed_write_removes_nothing():
    def interrupt(*_):
        raise KeyboardInterrupt

    before = listing()
    with pytest.raises(KeyboardInterrupt):
        apr.save(NEW, "m/", files={"config.json": "{}"}, progress=interrupt)
    assert listing() == before


@pytest.mark.parametrize(("name", "file"), [("m/", "m/model.safetensors"), ("m.apr", "m.apr")])
@posix_only
def test_shards_that_replace_a_private_file_are_private_throughout(name, file):
    def mode(path):
        return stat.S_IMODE(path.stat().st_mode)

    apr.save(OLD, name)
    os.chmod(file, 0o600)
    staged = set()
    apr.save(
        NEW, name, shard_size=1, progress=lambda *_: staged.update(map(mode, Path().rglob(".*.partial")))
    )
    assert staged == {0o700}
    assert {mode(path) for path in Path().rglob("*-of-*")} == {0o600}


@pytest.mark.models
def test_transformers_loads_only_the_new_model(transformers):
    save_decoder("m")
    Path("m/chat_template.jinja").write_text("old template")
    transformers.GenerationConfig(repetition_penalty=3.0).save_pretrained("m")
    save_decoder("new", num_hidden_layers=1)
    os.remove("new/generation_config.json")
    apr.convert("new", "m/")
    assert transformers.AutoTokenizer.from_pretrained("m").chat_template is None
    model = transformers.AutoModelForCausalLM.from_pretrained("m")
    assert (len(model.model.layers), model.generation_config.repetition_penalty or 1) == (1, 1)
