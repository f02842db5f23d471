"""`apr diff` between a Hugging Face model and a GGUF one."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import apr
from tests.tiny import decoder, gpt2, write_folder

EMBEDDINGS, QUERY = "model.embed_tokens.weight", "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def diff(run):
    return lambda a, b, code=0: json.loads(run("diff", a, b, "--json", code=code).stdout)


def export(config, weights, **options):
    apr.convert(write_folder(Path("m"), config, weights), "m.gguf", sync=False, **options)


@pytest.mark.parametrize("model", [decoder(), decoder("qwen2", tied=False), gpt2()])
def test_a_faithful_export_is_the_same_in_any_order_and_container(diff, model):
    config, weights = model
    export(config, {name: array.astype(ml_dtypes.bfloat16) for name, array in weights.items()})
    apr.convert("m", "hf.apr", sync=False)
    apr.convert("m.gguf", "gguf.apr", sync=False)
    count = len(apr.inspect("m.gguf").tensors)
    for a, b in (("m", "m.gguf"), ("m.gguf", "m"), ("hf.apr", "gguf.apr"), ("gguf.apr", "hf.apr")):
        result = diff(a, b)
        assert (result["same"], result["identical"], result["compared"]) == (True, count, count)
        assert "in another type" in result["notes"][-1]


def test_a_changed_weight_is_measured_against_the_first_model(diff):
    config, weights = decoder()
    export(config, weights)
    write_folder(Path("other"), config, weights | {QUERY: 2 * weights[QUERY]})
    for a, b, rmse in (("other", "m.gguf", 0.5), ("m.gguf", "other", 1)):
        [row] = diff(a, b, code=1)["different"]
        assert (row["name"], row["relative_rmse"]) == ("blk.0.attn_q.weight", rmse)


def test_a_quantized_export_shows_its_error(diff):
    config, weights = decoder()
    export(config, weights, quantize="q8_0")
    rows = {row["name"]: row for row in diff("m", "m.gguf", code=1)["different"]}
    error = np.asarray(apr.quantize(weights[QUERY], "q8_0")).astype("f8") - weights[QUERY]
    assert rows["blk.0.attn_q.weight"]["largest_error"] == np.abs(error).max()


@pytest.mark.parametrize(("factor", "code"), [(1, 0), (2, 1)])
def test_an_output_on_one_side_is_compared_with_the_embeddings(diff, factor, code):
    config, weights = decoder()
    export(config, weights)
    untied = config | {"tie_word_embeddings": False}
    write_folder(Path("other"), untied, weights | {"lm_head.weight": factor * weights[EMBEDDINGS]})
    result = diff("other", "m.gguf", code=code)
    assert [row["name"] for row in result["different"]] == ["output.weight"] * code
    assert result["only_in_a"] == result["only_in_b"] == []


def test_no_tokenizer_is_needed(diff):
    export(*decoder())
    Path("m/tokenizer.json").write_text("{")
    assert diff("m", "m.gguf")["same"]
    os.remove("m/tokenizer.json")
    assert diff("m", "m.gguf")["same"]


@pytest.mark.parametrize("model", [decoder(), gpt2()])
def test_without_a_config_the_gguf_model_is_mapped_back(diff, model):
    config, weights = model
    weights = {name: array for name, array in weights.items() if not name.endswith(".attn.bias")}
    export(config, weights)
    apr.convert("m.gguf", "odd.gguf", metadata={"tokenizer.ggml.model": "unheard of"}, sync=False)
    assert diff("m/model.safetensors", "odd.gguf")["identical"] == len(weights)


def test_tensors_that_an_export_leaves_out_are_named(diff):
    export(*gpt2())
    assert "'h.0.attn.bias'" in diff("m", "m.gguf")["notes"][1]


def test_a_generic_gguf_file_is_compared_by_name(diff):
    export(*decoder())
    apr.convert("m/model.safetensors", "generic.gguf", sync=False)
    assert diff("m", "generic.gguf")["notes"] == []


def test_comparing_nothing_is_said_with_its_cause(run, diff):
    config, weights = decoder()
    export(config, weights)
    write_folder(Path("other"), {"model_type": "unheard"}, weights)
    assert diff("other", "m.gguf", code=1)["compared"] == 0
    *_, note, _, last = run("diff", "other", "m.gguf", code=1).stdout.splitlines()
    assert "unheard" in note
    assert last.startswith("Nothing was compared")
