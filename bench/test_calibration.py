"""How much less does calibration lose than llama-quantize, on the same tokens, and how long does it take?

One model's cases take one to two hours on two cores, since they calibrate six files or more.
"""

import sys
import time
from contextlib import closing

import pytest

import apr
from apr.conversion.calibrate import calibrated_together
from apr.conversion.convert import prepare, write_prepared
from apr.conversion.request import check_request
from apr.formats.opening import open_source
from apr.tensors.options import Access
from bench import quality
from bench.goals import QUALITY_GOALS
from bench.processes import peak_memory
from tests.hub import DISTILGPT2, GRANITE_350M, GRANITE_MOE, SMOLLM_360M, model_folder

RECIPES = ("Q4_K_M", "Q3_K_M", "IQ3_M", "IQ2_M")
RIVAL_RECIPES = (*RECIPES, "Q5_K_M", "Q5_K_S", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q3_K_L", "IQ3_XS", "IQ3_XXS")
EMBEDDING_TYPES = ("IQ3_S", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K")  # or their fallbacks
# The recipes at whose size a target is set. The docs' plot needs three.
SIZES = {GRANITE_350M: ("Q4_K_M", "IQ3_M", "IQ2_M"), GRANITE_MOE: ("IQ3_M",), SMOLLM_360M: ("IQ3_M",)}
WINDOWS, LENGTH = 12, 256


def calibration(model, tokens=quality.CALIBRATION_TOKENS):
    return {"calibration": quality.calibration_file(model), "calibration_tokens": tokens, "sync": False}


def peer_size(model, recipe):
    return quality.peer_file(model, recipe).stat().st_size


def best_recipe_that_fits(model, size, folder):
    """For each type of embedding the largest recipe, and of those the best with an importance matrix."""
    source, importance, found = quality.reference(model), {"imatrix": quality.peer_imatrix(model)}, {}
    for dtype in EMBEDDING_TYPES:
        choices = [{"quantize": name, "tensor_types": {"token_embd.*": dtype}} for name in RIVAL_RECIPES]
        sizes = [planned(source, folder / "m.gguf", each | importance).size() for each in choices]
        if fitting := [at for at, each in enumerate(sizes) if each <= size]:
            found[folder / f"{dtype}.gguf"] = choices[max(fitting, key=sizes.__getitem__)]
    for path, options in found.items():
        apr.convert(source, path, **options, **importance, sync=False)
    losses = quality.divergences(source, found, quality.HELD_OUT_TEXT, 4, LENGTH).mean((1, 2))
    return list(found.values())[losses.argmin()]


def planned(source, path, options, siblings=()):
    opened = siblings[0].request.source if siblings else open_source(source, Access())
    request = check_request(opened, str(path), "gguf", options, None, replace=True)
    return prepare(request, options, dry_run=False, siblings=siblings)


def calibrate_all(model, files):
    """As `apr release` does, which takes no types for single tensors."""
    models = {}
    for path, options in files.items():
        models[f"{path}.work"] = planned(
            model_folder(model), path, options | calibration(model), [*models.values()]
        )
    like = next(iter(models.values()))
    with closing(like.request.source), calibrated_together(like, models, lambda *_: None) as done:
        for each in done.values():
            write_prepared(each, dry_run=False)


@pytest.mark.parametrize("model", SIZES)
def test_kl_divergence(benchmark, tmp_path, model):
    texts = {"like": quality.HELD_OUT_TEXT, "unlike": quality.unlike_text()}
    rival = best_recipe_that_fits(model, peer_size(model, "IQ3_M"), tmp_path)
    ours = {name: {"quantize": name} for name in RECIPES} | {"rival": rival}
    ours |= {f"size of {name}": {"target_size": peer_size(model, name)} for name in SIZES[model]}
    paths = {name: tmp_path / f"ours {name}.gguf" for name in ours}
    benchmark.pedantic(calibrate_all, (model, {paths[name]: ours[name] for name in ours}), rounds=1)
    paths |= {f"peer {name}": quality.peer_file(model, name) for name in RECIPES}
    pairs = [(name, f"peer {name}") for name in RECIPES]
    pairs += [(f"size of {name}", f"peer {name}") for name in SIZES[model]] + [("size of IQ3_M", "rival")]

    results = []
    for kind, text in texts.items():
        found = quality.divergences(quality.reference(model), paths.values(), text, WINDOWS, LENGTH)
        by_name = dict(zip(paths, found, strict=True))
        for own, other in pairs:
            paired = quality.Paired.of(by_name[own], by_name[other])
            sizes = {"size": paths[own].stat().st_size, "peer_size": paths[other].stat().st_size}
            results.append({"own": own, "other": other, "text": kind} | sizes | paired._asdict())
            print(f"{model}, {own} beside {other}, {kind} text: {paired}")
    benchmark.extra_info.update(calibrated=model, rival=rival, pairs=results)
    for each in results:
        _, like, unlike = QUALITY_GOALS.get((each["own"], each["other"]), ("", 1, 1))
        most = like if each["text"] == "like" else unlike
        assert 0 < each["kl"] <= most * each["peer_kl"] + 2 * each["difference_error"], each


@pytest.mark.quick
def test_a_short_calibration(benchmark, report_ratio, tmp_path):
    files = tmp_path / "ours.gguf", quality.peer_file(DISTILGPT2, "Q3_K_M", 2048)
    options = calibration(DISTILGPT2, 2048) | {"quantize": "Q3_K_M"}
    benchmark.pedantic(apr.convert, (model_folder(DISTILGPT2), files[0]), options, rounds=1)
    found = quality.divergences(quality.reference(DISTILGPT2), files, quality.HELD_OUT_TEXT, 8, 128)
    report_ratio("kl", float(found[1].mean() / found[0].mean()))


@pytest.mark.parametrize(
    ("key", "options", "passes"),
    [("calibrate", ["-q", "Q4_K_M"], 4), ("target-size", ["--target-size", "200MB"], 6)],
)
def test_speed_and_memory(benchmark, report_ratio, tmp_path, key, options, passes):
    """The peer is transformers' own forward pass: half a pass before the job, and half after it."""
    import torch
    import transformers

    torch.set_num_threads(quality.THREADS)
    folder, tokens = model_folder(GRANITE_350M), quality.CALIBRATION_TOKENS
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def half_a_pass():
        model(torch.randint(1000, (1, quality.WINDOW)), use_cache=False)
        start = time.perf_counter()
        for sequence in torch.randint(1000, (tokens // quality.WINDOW // 2, 1, quality.WINDOW)):
            model(sequence, use_cache=False)
        return time.perf_counter() - start

    text = ["--calibrate", quality.calibration_file(GRANITE_350M), "--calibration-tokens", str(tokens)]
    options = [*options, "--threads", str(quality.THREADS)]
    command = [sys.executable, "-m", "apr", "convert", folder, tmp_path / "m.gguf", *options, *text]
    before = half_a_pass()
    peak = benchmark.pedantic(peak_memory, (command,), rounds=1)
    seconds, one_pass = benchmark.stats.stats.min, before + half_a_pass()
    benchmark.extra_info.update(seconds=seconds, peer_seconds=passes * one_pass, peak_bytes=peak)
    report_ratio(key, passes * one_pass / seconds)
    assert peak < 2.5 * 2**30
