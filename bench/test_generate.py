"""How many tokens a second does a quantized model give through transformers, and in how much memory?"""

import time
from contextlib import closing

import pytest

import apr
from tests.hub import SMOLLM_360M, model_folder

THREADS = 2
TOKENS = 48
PROMPT = "The history of the printing press begins"


@pytest.fixture
def torch():
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    yield torch
    torch.set_num_threads(before)


def weight_bytes(model):
    return sum(getattr(parameter, "blocks", parameter).nbytes for parameter in model.parameters())


def llama_cpp_speed(path, ids):
    from llama_cpp import Llama

    times = []
    with closing(Llama(str(path), n_threads=THREADS, n_threads_batch=THREADS, verbose=False)) as model:
        for _ in range(5):
            model.reset()
            start = time.perf_counter()
            list(zip(range(TOKENS), model.generate(ids, temp=0), strict=False))
            times.append(time.perf_counter() - start)
    return TOKENS / min(times)


def test_generate(compare, benchmark, torch, tmp_path):
    from transformers import AutoModelForCausalLM

    folder = model_folder(SMOLLM_360M)
    for name in ("model.apr", "model.gguf"):
        apr.convert(folder, tmp_path / name, quantize="q4_0", sync=False)
    quantized, tokenizer = apr.torch.from_pretrained(tmp_path / "model.apr")
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer(PROMPT, return_tensors="pt")

    def generate(model):
        return model.generate(**prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)

    ids = compare("generate", lambda: generate(quantized), lambda: generate(original), rounds=5)
    figures = benchmark.extra_info
    figures.update(
        tokens_per_second=TOKENS / figures["seconds"],
        peer_tokens_per_second=TOKENS / figures["peer_seconds"],
        llama_cpp_tokens_per_second=llama_cpp_speed(tmp_path / "model.gguf", prompt.input_ids[0].tolist()),
        weight_bytes=weight_bytes(quantized),
        peer_weight_bytes=weight_bytes(original),
    )
    assert figures["weight_bytes"] < figures["peer_weight_bytes"] / 4
    assert ids.shape == (1, prompt.input_ids.shape[1] + TOKENS)
    with torch.no_grad():  # The original finds the text likely, so it is no gibberish.
        assert original(ids, labels=ids).loss < 2.5
