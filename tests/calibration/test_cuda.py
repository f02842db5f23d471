"""That a real CUDA device gives the CPU's results. `make test-cuda` runs these tests, and CI does not."""

import numpy as np
import pytest

import apr
from tests.calibration.test_encoder import CALIBRATED, OPTIONS, UNSEEN
from tests.decoders import FAMILIES, TEXT, save_decoder
from tests.mapping.tiny_encoders import ENCODERS, save_tiny_encoder
from tests.mapping.tiny_models import TINY, save_tiny_model
from tests.runner.test_generating import stepped_logits
from tests.tiny import Gguf

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("torch")]

DEVICES = ("cuda", "cpu")
OWN_TEXT = OPTIONS | {"calibration": True, "calibration_tokens": 1024}
SIZED = {"target_size": "8bpw", "calibration": [TEXT], "calibration_tokens": 512, "threads": 1}


def divergences(model, paths, device="cpu"):
    return [each.kl for each in apr.evaluate(model, paths, text=[UNSEEN], tokens=1024, device=device)]


@pytest.mark.parametrize("options", [CALIBRATED, OWN_TEXT, SIZED], ids=["text", "own text", "target size"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_loses_as_little_as_the_cpus(tmp_path, family, options):
    save_decoder(model := tmp_path / "model", family)
    paths = [tmp_path / f"{device}.apr" for device in DEVICES]
    for device, path in zip(DEVICES, paths, strict=True):
        notes = apr.convert(model, path, **options, device=device).notes
        assert any("runs on cuda" in note for note in notes) == (device == "cuda")
    on_gpu, on_cpu = divergences(model, paths)
    assert on_gpu < 1.25 * on_cpu


@pytest.mark.parametrize("family", ["llama", "mixtral", "granitemoehybrid"])
def test_a_second_run_gives_the_same_file(tmp_path, family):
    save_decoder(model := tmp_path / "model", family)
    for name in ("first.apr", "second.apr"):
        apr.convert(model, tmp_path / name, **SIZED | {"calibration": True}, device="cuda")
    np.testing.assert_equal(*(apr.load(tmp_path / name, dtype="f32") for name in ("first.apr", "second.apr")))


@pytest.mark.parametrize("family", FAMILIES)
def test_evaluating_gives_the_cpus_figure(tmp_path, family):
    save_decoder(model := tmp_path / "model", family)
    apr.convert(model, path := tmp_path / "m.apr", **OPTIONS)
    on_gpu, on_cpu = (divergences(model, [path], device) for device in DEVICES)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_importance_matrix_has_the_cpus_values(tmp_path, family):
    save_decoder(model := tmp_path / "model", family)
    for device in DEVICES:
        apr.imatrix(model, [TEXT], tmp_path / f"{device}.gguf", calibration_tokens=128, device=device)
    on_gpu, on_cpu = (Gguf(tmp_path / f"{device}.gguf").tensors for device in DEVICES)
    assert on_gpu.keys() == on_cpu.keys()
    for name, values in on_gpu.items():
        np.testing.assert_allclose(values, on_cpu[name], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_gives_the_logits_of_transformers_wherever_the_matrices_wait(torch, tmp_path, family):
    model, tokens = save_decoder(tmp_path, family), torch.randint(258, (3, 20))
    expected = model(tokens, use_cache=False).logits
    on_gpu = stepped_logits(torch, tmp_path, tokens, 0, "cuda", 1 << 30)
    assert ((on_gpu - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.12
    assert torch.equal(stepped_logits(torch, tmp_path, tokens, 10_000, "cuda", 10_000), on_gpu)


# The tokenizer of an XLM model alone is larger than the target size.
@pytest.mark.parametrize("family", [name for name in ENCODERS if "xlm" not in name])
def test_an_encoder_gives_the_cpus_figures(tmp_path, path, family):
    folder = save_tiny_encoder(tmp_path / family, ENCODERS[family])
    apr.convert(folder, path, **SIZED | {"target_size": "10bpw", "calibration": True}, device="cuda")
    (on_gpu,), (on_cpu,) = (apr.evaluate(folder, path, tokens=512, device=device) for device in DEVICES)
    figures = [each.cosine or each.rank_agreement for each in (on_gpu, on_cpu)]
    assert figures[0] == pytest.approx(figures[1], abs=0.02)
    assert min(figures) > 0.8


def test_a_release_calibrates_and_measures_its_files(tmp_path):
    save_tiny_model(model := tmp_path / "model", TINY["llama3"])
    options = {"calibration": True, "calibration_tokens": 512, "tokens": 1024, "device": "cuda"}
    paths = apr.release(model, tmp_path / "out", quantize="q8_0,q4_0", **options)
    fine, coarse = (next(path for path in paths if name in path) for name in ("Q8_0", "Q4_0"))
    fine, coarse = apr.evaluate(model, [fine, coarse], text=[UNSEEN], tokens=512, runtime="torch")
    assert fine.kl < coarse.kl / 10
