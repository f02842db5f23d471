"""Releases: the same files as separate conversions give, with shared work, and resumable."""

import hashlib
import os
import shutil
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import huggingface_hub
import pytest

import apr
from apr.releases import folder as folder_module
from tests.decoders import TEXT
from tests.mapping.tiny_models import TINY, save_tiny_model
from tests.releases.releases import RECIPES, STEM, contents, inodes, listed, release, retrain, write_model
from tests.support import WINDOWS
from tests.tiny import Gguf

pytestmark = pytest.mark.usefixtures("fixed_clock")


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / STEM)


@pytest.mark.parametrize("kind", ["gguf", "apr"])
def test_each_file_is_what_convert_writes(model, tmp_path, kind):
    paths = apr.release(model, out := tmp_path / "out", quantize=RECIPES, target_size="5bpw", format=kind)
    choices = {recipe.upper(): {"quantize": recipe} for recipe in RECIPES} | {"5bpw": {"target_size": "5bpw"}}
    for label, options in choices.items():
        apr.convert(model, alone := tmp_path / f"alone.{kind}", **options)
        assert (out / f"{STEM}-{label}.{kind}").read_bytes() == alone.read_bytes()
    assert sorted(map(os.path.basename, paths)) == sorted(contents(out))
    assert sorted(set(os.listdir(out)) - set(contents(out))) == [".apr-release.json"]
    assert len(listed(out)) == len(choices)


def test_a_tensor_is_read_once_and_encoded_once_in_each_type(model, monkeypatch):
    encoded, recode, read, borrow = Counter(), apr._kernels.recode, [], apr.tensors.data.StoredData.view

    def counting(source, source_type, destination, dtype, *rest):
        encoded[hashlib.sha256(source).digest(), dtype] += 1
        return recode(source, source_type, destination, dtype, *rest)

    def viewing(self, start, stop):
        read.append((stop - start) * self._storage.name.endswith(".safetensors"))
        return borrow(self, start, stop)

    monkeypatch.setattr("apr._kernels.recode", counting)
    monkeypatch.setattr("apr.tensors.data.StoredData.view", viewing)
    release(model)
    assert set(encoded.values()) == {1}
    assert sum(read) == pytest.approx((model / "model.safetensors").stat().st_size, rel=0.02)


def test_the_hub_reads_the_card(model):
    apr.convert(model, source := model.parent / "m.apr")
    card = huggingface_hub.ModelCard.load(release(source, shard_size="400KB") / "README.md")
    assert (card.data.base_model, card.data.license, card.data.language) == (None, "mit", ["en", "no"])
    assert f"| [{STEM}-Q8_0-00001-of-00003.gguf]({STEM}-Q8_0-00001-of-00003.gguf) (3 files) | 8" in card.text
    assert f"apr release m.apr {STEM}-GGUF -q q8_0,q4_k_m,q4_k_s,bf16 --shard-size 400KB" in card.text
    assert str(model.parent) not in card.content


def test_a_name_from_the_file_stays_text(model, tmp_path):
    name = "../[x](http://e) | `y`\n---"
    apr.convert(model, tmp_path / "m.gguf", metadata={"general.basename": name, "general.name": name})
    out = release(tmp_path / "m.gguf", quantize="q8_0")
    assert "x-http-e-y-1M-Instruct-Q8_0.gguf" in os.listdir(out)
    assert "http://e" not in huggingface_hub.ModelCard.load(out / "README.md").content


def test_signed_files(model, keys):
    out = release(model, format="apr", sign=keys.signer)
    for path in out.glob("*.apr"):
        assert apr.verify(path, trust=keys.signer.public_key).signed
    assert apr.verify(out, trust=keys.signer.public_key).trusted
    assert keys.signer.public_key.fingerprint in (out / "README.md").read_text()


@pytest.mark.parametrize("finished", [0, 2])
def test_a_stopped_release_goes_on_without_encoding_again(model, monkeypatch, finished):
    expected, finish, count = contents(release(model, "whole")), folder_module.Folder.finish, iter(range(9))

    def stop(*arguments):
        if next(count) == finished:
            raise KeyboardInterrupt
        finish(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(folder_module.Folder, "finish", stop)
        with pytest.raises(KeyboardInterrupt):
            release(model)
    before = inodes(out := model.parent / "out")
    assert "README.md" not in os.listdir(out)
    monkeypatch.setattr("apr._kernels.recode", None)
    assert contents(release(model)) == expected
    assert len(before.items() & inodes(out).items()) == finished


@pytest.mark.parametrize("change", ["damage", "weights"])
def test_waiting_tensors_that_no_longer_hold_are_encoded_again(model, monkeypatch, change):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(folder_module.Folder, "finish", stop)
        with pytest.raises(KeyboardInterrupt):
            release(model)
    work = model.parent / "out" / ".apr-release.work"
    assert WINDOWS or work.stat().st_mode & 0o777 == 0o700
    waiting = list(work.glob("*.blocks"))
    assert waiting
    if change == "weights":
        retrain(model)
    else:
        for file in waiting:
            file.write_bytes(bytes(9) + file.read_bytes()[9:])
    assert contents(release(model)) == contents(release(model, "whole"))


def test_a_full_disk_is_found_first(model, monkeypatch):
    total = sum(map(len, contents(release(model, "whole")).values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, int(0.99 * total)))
    with pytest.raises(OSError, match=r"the release needs .* of disk"):
        release(model)
    assert not (model.parent / "out").exists()


@pytest.mark.parametrize("options", [{}, {"shard_size": "300KB"}, {"format": "apr", "shard_size": "300KB"}])
def test_workers_write_the_same_bytes(model, options):
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        spread = release(model, "spread", executor=executor, **options)
    assert contents(spread) == contents(release(model, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "name must be like") for name in ("", "../x", "a b", "/x", "$(x)", "x" * 151)),
        ({"quantize": "q8_0,q4_9"}, "must be one of"),
        ({"quantize": "iq2_xxs"}, "add --calibrate"),
        ({"target_size": "1KB"}, "smallest possible"),
        ({"imatrix": __file__, "calibration": True}, "only one of them"),
        ({"format": "onnx"}, "gguf or apr"),
        ({"effort": "low"}, "add --calibrate"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(model, options, message):
    with pytest.raises((ValueError, apr.AprError), match=message):
        release(model, **options)
    assert os.listdir(model.parent) == [STEM]


@pytest.mark.models
def test_a_calibrated_release_runs_the_float_model_once(torch, tmp_path, monkeypatch):
    from apr.calibration.original import OriginalPass

    save_tiny_model(model := tmp_path / STEM, TINY["qwen3"])
    (text := tmp_path / "text.txt").write_text(TEXT + TEXT[::-1], "utf-8")
    shared, passes, run = {"calibration": text, "threads": 1}, [], OriginalPass.run
    monkeypatch.setattr(OriginalPass, "run", lambda *arguments: passes.append(1) or run(*arguments))
    size = apr.convert(model, tmp_path / "m.gguf", quantize="q5_1").size
    options = shared | {"quantize": "q4_0,iq4_nl,f16", "target_size": size, "text": [TEXT[9:]]}
    out = release(model, **options)
    assert len(passes) == Gguf(tmp_path / "m.gguf")["qwen3.block_count"]

    for label, choice in (("Q4_0", "quantize"), ("IQ4_NL", "quantize"), (f"{size}B", "target_size")):
        apr.convert(model, tmp_path / "m.gguf", **shared, **{choice: label})
        assert next(out.glob(f"*-{label}.gguf")).read_bytes() == (tmp_path / "m.gguf").read_bytes()
    apr.imatrix(model, text, tmp_path / "imatrix.gguf", threads=1)
    (matrix,) = out.glob("*-imatrix.gguf")
    assert matrix.read_bytes() == (tmp_path / "imatrix.gguf").read_bytes()
    (found,) = apr.evaluate(model, next(out.glob("*-Q4_0.gguf")), text=[TEXT[9:]], threads=1)
    assert f"| {found.kl:.5f}" in (out / "README.md").read_text()
    assert Path(out, "quality.png").read_bytes().startswith(b"\x89PNG")

    expected = contents(out)
    matrix.unlink()
    assert contents(release(model, **options)) == expected


@pytest.mark.models
def test_a_size_that_needs_no_rounding_stays_plain_in_a_calibrated_release(torch, tmp_path):
    tiny = TINY["qwen3"]
    save_tiny_model(model := tmp_path / STEM, tiny._replace(settings=tiny.settings | {"hidden_size": 256}))
    out = release(model, quantize="q4_0", target_size="40bpw", calibration=[TEXT], threads=1)
    apr.convert(model, tmp_path / "m.gguf", target_size="40bpw")
    assert next(out.glob("*-40bpw.gguf")).read_bytes() == (tmp_path / "m.gguf").read_bytes()


@pytest.mark.models
def test_a_multimodal_model_gets_its_projector(tmp_path):
    from tests.mapping.test_projectors import save_multimodal_model

    model = save_multimodal_model(tmp_path / STEM, "gemma3")
    apr.convert(model, tmp_path / "m.gguf", mmproj=True, dtype="f16")
    (projector,) = release(model, quantize="q8_0").glob("mmproj-*-F16.gguf")
    assert projector.read_bytes() == (tmp_path / "m.gguf").read_bytes()
    assert f"--mmproj {projector.name}" in (projector.parent / "README.md").read_text()


def test_a_repository_of_the_hub_is_no_destination(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="does not commit to the Hub"):
        apr.release(model, "hf://me/name", quantize=["q8_0"])
    assert os.listdir(tmp_path) == [STEM]


@pytest.mark.models
def test_a_decoder_with_no_gguf_family_is_calibrated_as_apr(torch, tmp_path):
    import transformers

    save_tiny_model(model := tmp_path / STEM, TINY["qwen3"])
    size = transformers.AutoConfig.from_pretrained(model).vocab_size
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.StableLmConfig(
        vocab_size=size, num_hidden_layers=1, max_position_embeddings=64, **shape
    )
    transformers.StableLmForCausalLM(config).save_pretrained(model)
    shared = {"quantize": "q4_0", "calibration": [TEXT], "threads": 1}
    out = release(model, format="apr", **shared)
    apr.convert(model, tmp_path / "m.apr", **shared)
    assert next(out.glob("*.apr")).read_bytes() == (tmp_path / "m.apr").read_bytes()
    assert not list(out.glob("*.gguf"))
