"""A cast updates the dtype that transformers would load the weights in."""

import json

import pytest

import apr
from tests.support import weights

MODEL = {"w": weights(4, 32)}


def config_with(dtype):
    return {
        "dtype": dtype,
        "name": "café",
        "limit": float("inf"),
        "mamba_ssm_dtype": "float64",
        "text_config": {"torch_dtype": dtype, "encoder": {"dtype": dtype}},
        "vision_config": {"torch_dtype": None},
        "audio_config": {"dtype": {"": dtype, "codec": dtype}},
        "cache_config": {"dtype": "int8"},
    }


def with_convert(files, destination, **options):
    apr.save(MODEL, "in/", files=files)
    apr.convert("in", destination, **options)


def with_writer(files, destination, **options):
    with apr.Writer(destination, **options) as writer:
        writer.add_tensor("w", MODEL["w"])
        writer.add_file("config.json", files["config.json"])


def config_in(path):
    with apr.open(path) as reader:
        return reader.read_file("config.json")


@pytest.mark.parametrize("write", [with_convert, with_writer])
@pytest.mark.parametrize("destination", ["out/", "out.apr"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [({"dtype": "f32"}, "float32"), ({"dtype": "f16"}, "float16"), ({"quantize": "f16"}, "float16")],
)
def test_every_dtype_of_the_config_follows(tmp_path, monkeypatch, write, destination, options, expected):
    monkeypatch.chdir(tmp_path)
    if "quantize" in options and destination == "out/":
        options = {"dtype": options["quantize"]}
    write({"config.json": json.dumps(config_with("bfloat16"))}, destination, **options)
    assert json.loads(config_in(destination)) == config_with(expected)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (b'{"dtype":"bfloat16"}', {}),
        (b'{"dtype":"bfloat16"}', {"quantize": "q8_0"}),
        (b'{"dtype":"float16"}', {"dtype": "f16"}),
        (b'{"vocab_size":1}', {"dtype": "f16"}),
        (b"not JSON", {"dtype": "f16"}),
    ],
)
def test_otherwise_it_keeps_its_bytes(path, config, options):
    apr.save(MODEL, path, files={"config.json": config}, **options)
    assert config_in(path) == config
