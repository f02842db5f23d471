"""apr meta and apr card on GGUF files, as gguf-py reads the result."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import apr
from tests import llamacpp, tiny
from tests.tiny import Gguf

TEMPLATE = "{% for m in messages %}\n«{{ m.content }}»\n{% endfor %}"


@pytest.fixture
def before(tmp_path):
    folder = tiny.write_folder(tmp_path / "model", *tiny.decoder(layers=2))
    apr.convert(
        folder, tmp_path / "m.gguf", quantize="q8_0", metadata={"general.license": "other"}, sync=False
    )
    return Gguf(tmp_path / "m.gguf")


def changed_keys(after, before):
    np.testing.assert_equal(after.tensors, before.tensors)
    assert after.types == before.types
    return {
        name for name in {*after.stored, *before.stored} if after.stored.get(name) != before.stored.get(name)
    }


def test_only_the_named_keys_change_and_no_tensor_is_decoded(run, before, monkeypatch):
    monkeypatch.setattr("apr._kernels.recode", None)
    Path("chat.jinja").write_bytes(b"\xef\xbb\xbf" + TEMPLATE.replace("\n", "\r\n").encode())
    changes = ["--set-file", "tokenizer.chat_template=chat.jinja", "--set", "tokenizer.ggml.eos_token_id=3"]
    run("meta", "m.gguf", *changes, "--set", 'general.name="Pets"', "--unset", "general.license")
    after = Gguf("m.gguf")
    names = {"tokenizer.chat_template", "tokenizer.ggml.eos_token_id", "general.name", "general.license"}
    assert changed_keys(after, before) == names
    assert (after["tokenizer.chat_template"], after["tokenizer.ggml.eos_token_id"]) == (TEMPLATE, 3)
    assert after.kinds["tokenizer.ggml.eos_token_id"] == ["UINT32"]
    assert "general.license" not in after.kinds
    assert json.loads(run("meta", "m.gguf", "general.name").output) == "Pets"
    run("meta", "m.gguf", "--unset", "general.name")
    assert "general.name" not in Gguf("m.gguf").kinds


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "tokenizer.ggml.eos_token_id=99999"], "must be a token's number"),
        (["--set", 'llama.block_count="2"'], "cannot hold"),
        (["--set", "general.alignment=48"], "power of two"),
        (["--unset", "general.architecture"], "cannot load"),
        (["--set-file", "tokenizer.chat_template=m.gguf"], "not UTF-8"),
    ],
)
def test_an_edit_that_would_break_the_model_leaves_it_whole(run, before, flags, message):
    content = Path("m.gguf").read_bytes()
    assert message in run("meta", "m.gguf", *flags, code=1).output
    assert Path("m.gguf").read_bytes() == content
    assert sorted(os.listdir()) == ["m.gguf", "model"]


def test_of_a_split_model_only_the_first_part_changes(run, before):
    apr.convert("m.gguf", "s.gguf", shard_size="20KB")
    first, *others = sorted(Path().glob("s-*.gguf"))
    old, contents = Gguf(first), [path.read_bytes() for path in others]
    run("meta", others[-1], "--set", "tokenizer.ggml.eos_token_id=3")
    assert changed_keys(Gguf(first), old) == {"tokenizer.ggml.eos_token_id"}
    assert [path.read_bytes() for path in others] == contents
    assert apr.verify(first).metadata.custom["tokenizer.ggml.eos_token_id"] == 3


def test_a_card_sets_the_keys_that_llama_cpp_s_converter_takes_from_it(run, before):
    assert "license: other" in run("card", "m.gguf").output
    Path("README.md").write_text(
        "---\nlicense: mit\nlanguage: [de]\nbase_model: a/b\n---\n\n# Pets\n\nCats.\n"
    )
    run("card", "m.gguf", "--set", "README.md")
    after = Gguf("m.gguf")
    assert all(name.startswith(("general.", "apr.")) for name in changed_keys(after, before))
    assert (after["general.license"], after["general.languages"]) == ("mit", ["de"])
    assert after["general.base_model.0.repo_url"] == "https://huggingface.co/a/b"
    assert "Cats." in run("card", "m.gguf").output


@pytest.mark.models
def test_llama_cpp_sees_the_edit(run, before):
    Path("chat.jinja").write_text(TEMPLATE, "utf-8")
    run("meta", "m.gguf", "--set-file", "tokenizer.chat_template=chat.jinja")
    run("meta", "m.gguf", "--set", "tokenizer.ggml.eos_token_id=3")
    with llamacpp.load("m.gguf", context=32) as model:
        assert (model.metadata["tokenizer.chat_template"], model.token_eos()) == (TEMPLATE, 3)
