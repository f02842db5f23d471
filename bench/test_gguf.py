"""How fast does a GGUF file open, and is our Q4_K_M as close to the original model as llama-quantize's?"""

import shutil

import gguf
import numpy as np
import pytest

import apr
from tests import llamacpp
from tests.hub import GPT2, SMOLLM_135M, model_folder

WINDOW, WINDOWS = 256, 16


@pytest.mark.quick
def test_open(compare, tmp_path):
    path = tmp_path / "smol.gguf"
    apr.convert(model_folder(SMOLLM_135M), path, quantize="q8_0", sync=False)

    def names():
        with apr.open(path) as reader:
            return list(reader)

    expected = []

    def peer():
        expected[:] = [tensor.name for tensor in gguf.GGUFReader(path).tensors]

    assert compare("open-gguf", names, peer, rounds=3) == expected


def log_probabilities(model, ids):
    """Of the second half of the window, where each token has some context, as llama-perplexity scores it."""
    logits = llamacpp.logits(model, ids)[len(ids) // 2 :]
    logits -= logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


@pytest.mark.parametrize("name", [GPT2, SMOLLM_135M])
def test_kl_divergence_of_q4_k_m(benchmark, tmp_path, name):
    paths = [tmp_path / f"{which}.gguf" for which in ("plain", "ours", "theirs")]
    apr.convert(model_folder(name), paths[0], dtype="float32", sync=False)
    benchmark.pedantic(apr.convert, paths[:2], {"quantize": "q4_k_m", "sync": False}, rounds=1)
    llamacpp.quantize(paths[0], paths[2], "q4_k_m")

    plain, ours, theirs = (llamacpp.load(path, context=WINDOW, logits_all=True) for path in paths)
    with plain as plain, ours as ours, theirs as theirs:
        ids = llamacpp.token_ids(plain, " ".join(llamacpp.PROSE.split()))
        divergences = []
        for start in np.linspace(0, len(ids) - WINDOW, WINDOWS, dtype=int):
            exact, *others = (
                log_probabilities(model, ids[start:][:WINDOW]) for model in (plain, ours, theirs)
            )
            divergences.append([(np.exp(exact) * (exact - other)).sum(axis=-1).mean() for other in others])
    shutil.rmtree(tmp_path)

    # Tokens of one window are not independent, so the error bar is the standard error over windows.
    ours, theirs = np.mean(divergences, axis=0).tolist()
    error_bar = float(np.std(divergences, axis=0, ddof=1)[1] / WINDOWS**0.5)
    benchmark.extra_info.update(model=name, kl=ours, peer_kl=theirs, peer_kl_error=error_bar)
    print(f"{name}: KL divergence {ours:.4f}, llama-quantize's {theirs:.4f} +- {error_bar:.4f}")
    assert 0 < ours <= theirs + error_bar
