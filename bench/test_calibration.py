"""How much less does --calibrate lose than llama-quantize, on the same tokens, and how long does it take?"""

import pytest

import apr
from bench import quality
from tests.hub import DISTILGPT2, GRANITE_350M, GRANITE_MOE, SMOLLM_360M, model_folder

WINDOWS = 8
GOALS = {"like": 0.5, "unlike": 0.9}  # our KL divergence over the peer's


def calibrate(model, destination, recipe, tokens=quality.CALIBRATION_TOKENS):
    text = {"calibration": quality.calibration_file(model), "calibration_tokens": tokens}
    return apr.convert(model_folder(model), destination, quantize=recipe, sync=False, **text)


@pytest.mark.quick
def test_a_short_calibration(benchmark, report_ratio, tmp_path):
    files = tmp_path / "ours.gguf", quality.peer_file(DISTILGPT2, "Q3_K_M", 2048)
    benchmark.pedantic(calibrate, (DISTILGPT2, files[0], "Q3_K_M", 2048), rounds=1)
    found = quality.divergences(quality.reference(DISTILGPT2), files, quality.HELD_OUT_TEXT, WINDOWS, 128)
    report_ratio("kl", float(found[1].mean() / found[0].mean()))


@pytest.mark.parametrize("recipe", ["Q4_K_M", "Q3_K_M", "IQ3_M", "IQ2_M"])
@pytest.mark.parametrize("model", [DISTILGPT2, GRANITE_350M, GRANITE_MOE, SMOLLM_360M])
def test_kl_divergence(benchmark, tmp_path, model, recipe):
    files = tmp_path / "ours.gguf", quality.peer_file(model, recipe)
    benchmark.pedantic(calibrate, (model, files[0], recipe), rounds=1)
    ratios = {}
    for kind, text in (("like", quality.HELD_OUT_TEXT), ("unlike", quality.unlike_text())):
        paired = quality.Paired.of(*quality.divergences(quality.reference(model), files, text, WINDOWS, 256))
        benchmark.extra_info[kind] = paired._asdict()
        ratios[kind] = paired.kl / paired.peer_kl
        print(f"{model} {recipe}, {kind} text: {paired}")
    files[0].unlink()
    assert all(0 < ratio < 1 for ratio in ratios.values()), ratios
    if model != DISTILGPT2:  # Most of its loss at four bits comes from llama.cpp's 8-bit activations.
        assert all(ratios[kind] <= goal for kind, goal in GOALS.items()), ratios


def test_speed(compare, tmp_path):
    """The peer is transformers' own forward pass, over four times as many tokens."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder(GRANITE_350M), dtype=torch.float32)
    tokens = torch.randint(1000, (4 * quality.CALIBRATION_TOKENS // quality.WINDOW, 1, quality.WINDOW))

    @torch.no_grad()
    def four_passes():
        for sequence in tokens:
            model(sequence, use_cache=False)

    report = compare(
        "calibrate", lambda: calibrate(GRANITE_350M, tmp_path / "m.gguf", "Q4_K_M"), four_passes, rounds=1
    )
    assert f"calibrated on {quality.CALIBRATION_TOKENS:,} tokens" in report.notes
