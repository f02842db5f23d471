"""Calibrated conversion: that it loses less, resumes, and refuses early."""

import errno
import hashlib
import os
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import apr
from tests.decoders import TEXT, save_decoder
from tests.mapping.tiny_models import TINY, save_tiny_model
from tests.tiny import Gguf

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]

UNSEEN = topics["calls"]
OPTIONS = {"quantize": "q4_0", "pure": True, "threads": 1, "sync": False}
CALIBRATED = OPTIONS | {"calibration": [TEXT], "calibration_tokens": 1024}


@pytest.fixture
def model(tmp_path):
    save_decoder(tmp_path / "model")
    return tmp_path / "model"


def loss_ratio(folder, suffix):
    """Return the KL divergence over plain rounding's, on a text that calibration has not seen."""
    plain, calibrated = folder.with_name(f"plain{suffix}"), folder.with_name(f"calibrated{suffix}")
    before = apr.convert(folder, plain, **OPTIONS)
    after = apr.convert(folder, calibrated, **CALIBRATED)
    assert [row.dtype for row in after.tensors] == [row.dtype for row in before.tensors]
    # It runs neither a prediction layer's own embedding nor the last mixer of several streams, and
    # DeepSeek-V4 only looks up its biases by position.
    unreached = [note for note in after.notes if "does not reach" in note]
    assert not [note for note in unreached if not re.search("nextn.embed|output_hc|_ape", note)]
    ours, theirs = apr.evaluate(folder, [calibrated, plain], text=[UNSEEN], tokens=1024, threads=1)
    return ours.kl / theirs.kl


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "gpt_oss", "mixtral", "granitemoehybrid"])
def test_an_apr_file_loses_less(tmp_path, family):
    save_decoder(tmp_path / "model", family, num_hidden_layers=4)
    assert loss_ratio(tmp_path / "model", ".apr") < 0.8


@pytest.mark.parametrize("family", [name for name in TINY if name != "gemma3-published"])  # It is large.
def test_every_row_reaches_its_place_in_gguf(tmp_path, family):
    """A row or column out of place would be far worse than plain rounding."""
    save_tiny_model(tmp_path / "model", TINY[family])
    assert loss_ratio(tmp_path / "model", ".gguf") < 0.95


def test_drift_correction_helps_on_unseen_text(model, monkeypatch):
    corrected = loss_ratio(model, ".apr")
    monkeypatch.setattr("apr.calibration.share.drift_correction", lambda _: None)
    assert corrected < 0.95 * loss_ratio(model, ".apr")


def test_a_gguf_source_gives_the_same_blocks_as_its_folder(tmp_path):
    save_tiny_model(tmp_path / "model", TINY["qwen3"])
    apr.convert(tmp_path / "model", tmp_path / "f32.gguf", dtype="f32")
    for source in ("model", "f32.gguf"):
        apr.convert(tmp_path / source, tmp_path / f"from-{source}.gguf", **CALIBRATED)
    one, other = (Gguf(tmp_path / f"from-{source}.gguf") for source in ("model", "f32.gguf"))
    assert (
        one["quantize.calibration.tokens"] == other["quantize.calibration.tokens"] == 512
    )  # all that TEXT has
    np.testing.assert_equal(one.tensors, other.tensors)


def test_the_file_records_the_text_without_holding_it(model, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    apr.convert(model, tmp_path / "m.apr", **CALIBRATED | {"calibration": tmp_path / "text.txt"})
    custom = apr.inspect(tmp_path / "m.apr").metadata.custom
    assert custom["quantize.calibration.sha256"] == hashlib.sha256(TEXT.encode()).hexdigest()
    assert custom["quantize.calibration.tokens"] == 1024
    assert TEXT[40:70].encode() not in (tmp_path / "m.apr").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["m.apr", "model", "text.txt"]
    apr.convert(tmp_path / "m.apr", tmp_path / "floats.apr", dtype="f32")
    assert "quantize.calibration.sha256" not in apr.inspect(tmp_path / "floats.apr").metadata.custom


def interrupt(source, destination, **changes):
    def stop_at_third_layer(done, _):
        if done == 2 and any(destination.parent.glob(f"{destination.name}.calibration/*.blocks")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        apr.convert(source, destination, **CALIBRATED | changes, progress=stop_at_third_layer)
    assert not destination.exists()


def blocks_of(path):
    return {
        name: np.asarray(apr.dequantize(value))
        for name, value in apr.load(path).items()
        if value.ndim > 1 and isinstance(value, apr.QuantizedTensor)
    }


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_resumed_job_gives_the_same_blocks(tmp_path, family):
    save_decoder(model := tmp_path / "model", family, tie_word_embeddings=True)
    apr.convert(model, tmp_path / "whole.apr", **CALIBRATED)
    interrupt(model, tmp_path / "m.apr")
    report = apr.convert(model, tmp_path / "m.apr", **CALIBRATED)
    assert "calibrated on 1,024 tokens; an earlier run had finished 2 of the layers" in report.notes
    np.testing.assert_equal(blocks_of(tmp_path / "m.apr"), blocks_of(tmp_path / "whole.apr"))
    assert not (tmp_path / "m.apr.calibration").exists()


def edit_weights(folder, name, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights[name])
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize("change", ["text", "tokens", "type", "weights", "damage"])
def test_work_from_other_inputs_is_done_again(model, tmp_path, change):
    changes = {
        "text": {"calibration": [TEXT[9:]]},
        "tokens": {"calibration_tokens": 512},
        "type": {"quantize": "iq4_nl"},
    }
    interrupt(model, tmp_path / "m.apr", **changes.get(change, {}))
    if change == "weights":
        edit_weights(model, "model.norm.weight", lambda values: values.fill(2))
    for file in (tmp_path / "m.apr.calibration").iterdir() if change == "damage" else ():
        file.write_bytes(bytes(9) + file.read_bytes()[9:])
    assert "calibrated on 1,024 tokens" in apr.convert(model, tmp_path / "m.apr", **CALIBRATED).notes


@pytest.mark.parametrize(
    ("text", "broken", "message"),
    [
        ("", None, "the text is empty"),
        ("few", None, "only 4 tokens"),
        (TEXT, "model.layers.3.mlp.up_proj.weight", "layer 3 is not finite"),
        (TEXT, "lm_head.weight", "logit is not finite"),
    ],
    ids=["empty", "short", "last layer", "output"],
)
def test_bad_input_fails_before_the_first_layer(model, tmp_path, text, broken, message):
    if broken:
        edit_weights(model, broken, lambda values: values.fill(np.nan))
    steps, options = [], CALIBRATED | {"calibration": [text]}
    with pytest.raises(apr.AprError, match=message):
        apr.convert(model, tmp_path / "m.apr", **options, progress=lambda *step: steps.append(step))
    assert not steps
    assert os.listdir(tmp_path) == ["model"]


def test_nan_that_no_token_reaches_fails_before_the_first_layer(model, tmp_path):
    edit_weights(model, "model.embed_tokens.weight", lambda values: values[-1].fill(np.nan))
    with pytest.raises(apr.QuantizationError, match=r"embed_tokens.*mend the weights"):
        apr.convert(model, tmp_path / "m.apr", **CALIBRATED, progress=lambda *_: pytest.fail("it started"))
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    ("name", "error"), [("absent/m.apr", FileNotFoundError), ("m.apr", IsADirectoryError)]
)
def test_a_bad_destination_fails_before_the_gradients(model, tmp_path, name, error):
    (tmp_path / "m.apr").mkdir()
    options = {"target_size": "8bpw", "calibration": [TEXT], "progress": lambda *_: pytest.fail("it started")}
    with pytest.raises(error):
        apr.convert(model, tmp_path / name, **options)


def test_a_full_disk_is_not_blamed_on_the_model(model, tmp_path, monkeypatch):
    from apr.runner.spill import Spill

    def store(spill, tensor, store=Spill.store):
        if tensor.ndim == 2 and tensor.is_floating_point():  # a matrix's inputs, from inside the layer
            raise OSError(errno.ENOSPC, "No space left on device")
        return store(spill, tensor)

    monkeypatch.setattr(Spill, "store", store)
    with pytest.raises(OSError, match="No space"):
        apr.convert(model, tmp_path / "m.apr", **CALIBRATED)


def test_singular_hessians_and_idle_experts_do_no_harm(tmp_path, monkeypatch):
    """One repeated token gives inputs of rank 1 and reaches few experts. One norm gives only zeros."""
    monkeypatch.setattr("apr.texts.mixture._ADDED_SEQUENCES", 0)
    save_decoder(model := tmp_path / "model", "mixtral")
    edit_weights(model, "model.layers.1.input_layernorm.weight", lambda values: values.fill(0))
    report = apr.convert(model, tmp_path / "m.apr", **CALIBRATED | {"calibration": ["a" * 40]})
    assert any(note.startswith("no token reached") for note in report.notes)
    apr.convert(model, tmp_path / "plain.apr", **OPTIONS)
    ours, plain = apr.evaluate(model, [tmp_path / "m.apr", tmp_path / "plain.apr"], text=[TEXT], tokens=1024)
    assert ours.kl < 1.5 * plain.kl


def test_weights_that_fit_their_type_are_left_as_they_are(model, tmp_path):
    options = OPTIONS | {"quantize": "q4_0", "tensor_types": {"*mlp*": "mxfp4"}}
    apr.convert(model, tmp_path / "rounded.apr", **options)
    apr.convert(tmp_path / "rounded.apr", tmp_path / "fitting.apr", dtype="f32")
    name = "model.layers.3.mlp.up_proj.weight"
    for source, is_kept in ((tmp_path / "fitting.apr", True), (model, False)):
        apr.convert(source, tmp_path / "m.apr", **CALIBRATED | options)
        found, plain = (apr.load(tmp_path / each, dtype="float32")[name] for each in ("m.apr", "rounded.apr"))
        assert np.array_equal(found, plain) == is_kept
