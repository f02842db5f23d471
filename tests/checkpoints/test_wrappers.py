"""The prefixes of torch.compile and DistributedDataParallel."""

import pytest
import safetensors.numpy

import apr
from tests.support import assert_same, weights
from tests.tiny import decoder, write_folder

MODEL = {"a.weight": weights(4, 32), "b.weight": weights(4, 32, seed=1)}


def prefixed(prefix, model=MODEL):
    return {prefix + name: array for name, array in model.items()}


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod.", "_orig_mod.module."])
def test_a_wrapped_model_exports_as_the_bare_one_does(tmp_path, fixed_clock, run, prefix):
    config, model = decoder()
    for name, tensors in (("bare", model), ("wrapped", prefixed(prefix, model))):
        (tmp_path / name).mkdir()
        report = apr.convert(write_folder(tmp_path / name / "m", config, tensors), f"{name}.gguf")
    assert any(repr(prefix) in note for note in report.notes)
    assert (tmp_path / "wrapped.gguf").read_bytes() == (tmp_path / "bare.gguf").read_bytes()
    for other in ("wrapped.gguf", "bare/m"):
        assert "without its prefix" in run("diff", "wrapped/m", other).output


@pytest.mark.parametrize("pattern", ["module.a.*", "a.*"])
def test_patterns_match_either_name(tmp_path, path, pattern):
    safetensors.numpy.save_file(prefixed("module."), tmp_path / "in.safetensors")
    for options in ({"exact": pattern}, {"tensor_types": {pattern: "keep"}}):
        report = apr.convert(tmp_path / "in.safetensors", path, dtype="float16", **options)
        assert {row.name: row.dtype for row in report.tensors} == {"a.weight": "F32", "b.weight": "F16"}
        assert not report.warnings


def test_a_prefix_that_some_names_lack_stays(tmp_path, path):
    model = prefixed("module.") | {"scale": weights(2)}
    safetensors.numpy.save_file(model, tmp_path / "in.safetensors")
    apr.convert(tmp_path / "in.safetensors", path)
    assert apr.load(path).keys() == model.keys()


@pytest.mark.parametrize("name", ["m.apr", "m.safetensors", "m/", "m.gguf"])
def test_names_that_were_saved_are_loaded(tmp_path, name):
    apr.save(prefixed("module."), f"{tmp_path}/{name}")
    assert_same(apr.load(tmp_path / name), prefixed("module."))


def test_an_apr_file_keeps_them_until_a_folder_needs_the_bare_ones(tmp_path, path):
    model = MODEL | {"tied": MODEL["a.weight"]}
    apr.save(prefixed("module.", model), path, files={"config.json": "{}"})
    apr.convert(path, path, compression="zstd")
    assert apr.load(path).keys() == prefixed("module.", model).keys()
    apr.convert(path, f"{tmp_path}/out/")
    assert_same(dict(sorted(apr.load(tmp_path / "out").items())), model)
