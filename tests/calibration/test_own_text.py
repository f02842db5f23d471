"""Calibrating, measuring and releasing with no text, with a poor one, and with a mixture."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest

import apr
from tests.calibration.test_encoder import OPTIONS, UNSEEN
from tests.decoders import TEXT, save_decoder
from tests.mapping.tiny_models import TINY, save_tiny_model
from tests.releases.releases import card_of, listed
from tests.tiny import Gguf

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]

OWN = OPTIONS | {"calibration": True, "calibration_tokens": 1024}
BASE_KINDS = ["code", "languages", "mathematics", "prose"]


@pytest.fixture
def model(tmp_path):
    save_decoder(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def llama(tmp_path):
    return save_tiny_model(tmp_path / "llama", TINY["llama3"])


@pytest.fixture
def batches(monkeypatch):
    """The numbers of the samples in each batch that is written."""
    from apr.texts.writer import Writer

    found, write = [], Writer.write
    monkeypatch.setattr(Writer, "write", lambda *given: found.append(given[1].numbers) or write(*given))
    return found


def loss_ratio(model, **options):
    plain, calibrated = model.with_name("plain.apr"), model.with_name("calibrated.apr")
    apr.convert(model, plain, **OPTIONS)
    report = apr.convert(model, calibrated, **OPTIONS | options)
    ours, theirs = apr.evaluate(model, [calibrated, plain], text=[UNSEEN], tokens=2048, threads=1)
    return ours.kl / theirs.kl, "\n".join(report.notes)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "granitemoehybrid"])
def test_its_own_text_lowers_the_loss_on_real_text(tmp_path, family):
    save_decoder(tmp_path / "model", family)
    ratio, notes = loss_ratio(tmp_path / "model", calibration=True, effort="low")
    assert ratio < 0.9
    assert "calibrated on 4,096 tokens that the model wrote" in notes


def test_a_repetitive_text_is_made_up_for(model):
    ratio, notes = loss_ratio(model, calibration=["all work and no play " * 2000])
    assert ratio < 1
    assert "only repeat earlier ones" in notes
    assert "so the model wrote some more" in notes


def test_a_stopped_job_keeps_its_samples(model, tmp_path, batches, monkeypatch):
    apr.convert(model, tmp_path / "whole.apr", **OWN)
    written, found = batches.copy(), []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("apr.calibration.encoder._round_layer", Mock(side_effect=KeyboardInterrupt))
        apr.convert(model, tmp_path / "resumed.apr", **OWN)
    apr.convert(model, tmp_path / "resumed.apr", **OWN)
    assert batches == 2 * written
    for name in ("whole.apr", "resumed.apr"):
        found.append(
            {key: bytes(getattr(each, "data", each)) for key, each in apr.load(tmp_path / name).items()}
        )
    assert found[0] == found[1]


def test_a_stopped_job_writes_new_samples_for_a_new_template(llama, path, batches, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("apr.calibration.encoder._round_layer", Mock(side_effect=KeyboardInterrupt))
        apr.convert(llama, path, **OWN)
    batches.clear()
    (llama / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    )
    apr.convert(llama, path, **OWN)
    assert batches


def test_the_command_mixes_texts_evenly(model, run):
    Path("a.txt").write_text(TEXT)
    Path("b.txt").write_text(UNSEEN)
    command = "convert", model, "m.apr", "-q", "q4_0", "--force", "--calibration-tokens", 768
    assert "768 tokens that the model wrote" in run(*command, "--calibrate").output
    assert "768 tokens, of which it wrote 384" in run(*command, "--calibrate", "--calibrate", "a.txt").output
    both = "--calibrate", "a.txt", "--calibrate", "b.txt"
    assert "768 tokens, of which it wrote 256" in run(*command, *both, "--calibrate").output
    assert "768 tokens\n" in run(*command, *both).output
    assert "does not exist" in run(*command, "--calibrate", "missing.txt", code=2).output


def test_a_dry_run_writes_no_text(model, run, batches):
    def seconds(effort):
        flags = "-q", "q4_0", "--calibrate", "--effort", effort, "--dry-run", "--json"
        return json.loads(run("convert", model, "m.apr", *flags).stdout)["estimate"]["seconds"]

    assert seconds("high") > seconds("LOW")
    assert not batches


def test_an_importance_matrix_needs_no_text(llama, run):
    assert (
        "512 tokens that the model wrote"
        in run("imatrix", llama, "i.gguf", "--calibration-tokens", 512).output
    )
    apr.imatrix(llama, "same.gguf", calibration_tokens=512, threads=1)
    assert (
        Gguf("i.gguf")["imatrix.datasets"]
        == Gguf("same.gguf")["imatrix.datasets"]
        == ["the model's own samples"]
    )
    Path("text.txt").write_text(TEXT)
    assert "looks like a text" in run("imatrix", llama, "text.txt", "--force", code=2).output
    assert Path("text.txt").read_text() == TEXT


def test_evaluation_needs_no_text(llama, run):
    for name in ("f32", "q8_0", "q4_0"):
        apr.convert(llama, f"{name}.gguf", quantize=name, sync=False)
    fine, coarse = apr.evaluate("f32.gguf", ["q8_0.gguf", "q4_0.gguf"], tokens=1024, threads=1)
    assert (fine.runtime, fine.own_text, list(fine.kl_by_kind)) == ("llama.cpp", True, BASE_KINDS)
    assert coarse.kl == pytest.approx(sum(coarse.kl_by_kind.values()) / 4)
    assert all(fine.kl_by_kind[kind] < coarse.kl_by_kind[kind] for kind in BASE_KINDS)
    output = run("eval", llama, "q4_0.gguf", "--tokens", 1024, "--threads", 1).output
    assert all(words in output for words in ("Mathematics", "the model's own", coarse.quality))
    assert "\n\nMean KL for each kind of text:\n" in output


def test_a_release_keeps_its_text_for_later_files(llama, tmp_path, batches):
    out, options = (
        tmp_path / "out",
        {"calibration": True, "calibration_tokens": 512, "tokens": 1024, "threads": 1},
    )
    paths = apr.release(llama, out, quantize="q4_0,q5_0", **options)
    kept = out / "calibration-512.jsonl"
    assert str(kept) in paths
    assert [len(json.loads(line)["tokens"]) for line in kept.read_bytes().splitlines()] == [256, 256]
    card = card_of(out).text
    assert "calibrated on the model's own text. What it wrote is in [calibration-512.jsonl]" in card
    assert "--calibration-tokens 512 --calibrate --tokens 1024" in card
    assert all(words in card for words in ("| Quality |", "| Mathematics |", "for measuring alone"))

    batches.clear()
    before = kept.read_bytes()
    apr.release(llama, out, quantize="iq4_nl", **options)
    assert len(batches[0]) > 3  # Only the text that measures it was written.
    assert kept.read_bytes() == before
    hashes = {
        Gguf(out / name)["quantize.calibration.sha256"] for name in listed(out) if "imatrix" not in name
    }
    assert len(hashes) == 1
    with pytest.raises(FileExistsError, match="calibrated on other tokens"):
        apr.release(llama, out, quantize="q4_0", calibration=True, effort="low")


def test_a_gpu_writes_the_text(model, tmp_path):
    from tests.mock_gpu import mock_gpu

    with mock_gpu() as gpu:
        apr.convert(model, tmp_path / "m.apr", **OWN | {"calibration_tokens": 64})
    assert gpu.operations["searchsorted"]
