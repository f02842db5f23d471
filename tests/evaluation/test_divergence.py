"""apr eval and apr.evaluate in torch, against figures from transformers' and llama.cpp's own logits."""

import json
import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import apr
from tests import llamacpp
from tests.decoders import TEXT, byte_tokenizer, save_decoder

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]

LENGTH, SEQUENCES = 32, 40
OPTIONS = {"text": [TEXT], "tokens": LENGTH * SEQUENCES, "runtime": "torch"}
FLAGS = ("--text", "text.txt", "--tokens", LENGTH * SEQUENCES, "--runtime", "torch")


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, "utf-8")
    saved = save_decoder(tmp_path / "float")
    apr.convert("float", "q8.apr", quantize="q8_0")
    apr.convert("float", "q4.gguf", quantize="q4_0")
    return saved


def sequences():
    return np.reshape(byte_tokenizer().encode(TEXT)[: LENGTH * SEQUENCES], (SEQUENCES, LENGTH))


def log_probabilities(logits):
    scored = np.asarray(logits, float)[:, LENGTH // 2 : -1]
    return scored - np.logaddexp.reduce(scored, axis=-1, keepdims=True)


def test_every_figure_is_that_of_whole_forward_passes(torch, transformers, model):
    apr.convert("q4.gguf", "decoded/", dtype="float32")
    decoded = transformers.AutoModelForCausalLM.from_pretrained("decoded").requires_grad_(False)
    tokens = sequences()
    p, q = (log_probabilities(each(torch.from_numpy(tokens)).logits) for each in (model, decoded))
    kl = (np.exp(p) * (p - q)).sum(-1)
    expected = {
        "size": Path("q4.gguf").stat().st_size,
        "bits_per_weight": apr.convert("float", "again.gguf", quantize="q4_0").bits_per_weight,
        "tokens": SEQUENCES * 15,
        "kl": kl.mean(),
        "kl_error": kl.mean(1).std(ddof=1) / SEQUENCES**0.5,
        "kl_median": np.median(kl),
        "kl_99": np.percentile(kl, 99),
        "same_top": (p.argmax(-1) == q.argmax(-1)).mean(),
        "perplexity": np.exp(-np.take_along_axis(q, tokens[:, LENGTH // 2 + 1 :, None], -1).mean()),
    }
    steps = []
    models = ["float", "q8.apr", "q4.gguf"]
    same, eight, four = apr.evaluate("float", models, **OPTIONS, progress=lambda *step: steps.append(step))
    assert four.name == "q4.gguf"
    assert {name: getattr(four, name) for name in expected} == pytest.approx(expected, rel=1e-3)
    assert (same.kl, same.same_top) == (0, 1)
    assert 0 < eight.kl < four.kl / 20
    assert steps == sorted(steps)
    assert steps[-1][0] == steps[-1][1]


def test_llama_cpp_finds_the_same_divergence(model):
    """Its files are decoded, so that it rounds no activations."""
    found = []
    for source in ("float", "q4.gguf"):
        apr.convert(source, "f32.gguf", dtype="f32")
        with llamacpp.load("f32.gguf", context=LENGTH, logits_all=True) as loaded:
            found.append(log_probabilities([llamacpp.logits(loaded, row.tolist()) for row in sequences()]))
    (result,) = apr.evaluate("float", "q4.gguf", **OPTIONS)
    assert result.kl == pytest.approx((np.exp(found[0]) * (found[0] - found[1])).sum(-1).mean(), rel=0.01)


def test_another_vocabulary_is_an_error(model, tmp_path):
    save_decoder(tmp_path / "larger", vocab_size=300)
    with pytest.raises(apr.ModelTypeError, match=r"larger: .* 300 tokens, not 260"):
        apr.evaluate("float", ["larger"], **OPTIONS)
    tokenizer = json.loads(Path("float/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    Path("float/tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(apr.ModelTypeError, match="is 'a', not 'b'"):
        apr.evaluate("float", ["q4.gguf"], **OPTIONS)


@pytest.mark.usefixtures("quick_passwords")
def test_a_reader_brings_its_keys_and_stays_open(model):
    apr.convert("q8.apr", "secret.apr", password="word")
    with pytest.raises(apr.DecryptionError):
        apr.evaluate("float", ["secret.apr"], **OPTIONS)
    with apr.open("secret.apr", password="word") as reader:
        (result,) = apr.evaluate("q8.apr", reader, text=[TEXT], tokens=LENGTH)
        assert reader["model.norm.weight"].shape == (32,)
    assert result.kl == 0
    assert math.isnan(result.kl_error)


def test_a_model_that_changes_meanwhile_is_an_error(model):
    def alter(done, _):
        if done:
            with open("q4.gguf", "r+b") as file:
                file.seek(-4, 2)
                file.write(bytes(4))

    with pytest.raises(apr.FormatError, match="changed"):
        apr.evaluate("float", ["q4.gguf"], text=[TEXT], tokens=LENGTH, progress=alter)


def test_the_command_is_a_gate_and_draws(model, run):
    result = run("eval", "float", "q8.apr", "q4.gguf", *FLAGS, "--json", "--plot", "kl.SVG")
    eight, four = json.loads(result.stdout)["models"]
    assert four == asdict(apr.evaluate("float", ["q4.gguf"], **OPTIONS)[0]) | {"quality": "poor"}
    assert "q4.gguf" in Path("kl.SVG").read_text()

    gated = run("eval", "float", "q8.apr", "q4.gguf", *FLAGS, "--max-kl", 2 * eight["kl"], code=3)
    assert f"{four['kl']:.5f}" in gated.stdout
    assert "q4.gguf" in gated.stderr
    assert "q8.apr" not in gated.stderr
    shown = json.loads(run("eval", "float", "q4.gguf", *FLAGS, "--max-kl", 0, "--json", code=3).stdout)
    assert (shown["ok"], shown["verdict"]) == (False, {"passed": False, "max_kl": 0, "failed": ["q4.gguf"]})
    run("eval", "float", "float", *FLAGS, "--max-kl", 0, "--plot", "zero.png")


def test_the_plot_s_ticks_are_all_decimals():
    from apr.evaluation.plot import draw

    fixed = {"name": "", "bits_per_weight": 4, "tokens": 9, "kl_error": 0}
    models = [apr.Evaluation(size=size, kl=kl, **fixed) for size, kl in ((1, 0.15), (2, 0.03))]
    picture = draw(models, ["a", "b"], "float", "svg")
    assert b"{0.06}" in picture
    assert b"times" not in picture


def test_the_command_refuses_bad_input_and_writes_nothing(model, run, tmp_path):
    Path("empty.txt").touch()
    before = set(tmp_path.iterdir())
    start = ("eval", "float", "q8.apr")
    assert "is empty" in run(*start, "--text", "empty.txt", "--plot", "kl.png", code=1).stderr
    assert ".png, .svg or .pdf" in run(*start, *FLAGS, "--plot", "q8.apr", code=2).stderr
    assert "0 or more" in run(*start, *FLAGS, "--max-kl", "nan", code=2).stderr
    assert "at least 32" in run(*start, "--text", "text.txt", "--tokens", 0, code=2).stderr
    assert set(tmp_path.iterdir()) == before
