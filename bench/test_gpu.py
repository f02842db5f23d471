"""How long does `-q Q4_K_M --calibrate` take on a GPU, on a small GPU, and on the same machine's CPU?

The models have the shapes of Llama 3.2 1B and Llama 3.1 8B, and random weights, so nothing is downloaded.
"""

import time
from functools import cache

import pytest

import apr
from apr.tensors.steps import Activity, Steps
from tests.decoders import byte_tokenizer

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")

SHARED = {"vocab_size": 128_256, "num_key_value_heads": 8, "bos_token_id": 0, "eos_token_id": 0}
SHAPES = {
    "1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
LOGIT_SPREAD = 5  # With less, the samples would count as noise, and be written a second time.


class Stopwatch(Steps):
    def __init__(self):
        super().__init__()
        self.first, self.last = {}, {}

    def __call__(self, bytes_done, bytes_in_all):
        pass

    def advance(self, activity, done, total):
        self.last[activity] = time.perf_counter()
        self.first.setdefault(activity, self.last[activity])

    def seconds(self, activity):
        return self.last[activity] - self.first[activity]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    import transformers

    def save(size):
        folder, config = tmp_path_factory.mktemp(size), transformers.LlamaConfig(**SHARED, **SHAPES[size])
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.model.norm.weight.data *= LOGIT_SPREAD / (config.initializer_range * config.hidden_size**0.5)
        model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        return folder

    return cache(save)


@pytest.mark.parametrize(
    ("size", "device", "free"),
    [("1B", "cuda", None), ("1B", "cpu", None), ("8B", "cuda", None), ("8B", "cuda", 12 * 10**9)],
    ids=["1B-cuda", "1B-cpu", "8B-cuda", "8B-small"],
)
def test_calibrating_with_no_text(benchmark, folder_of, tmp_path, size, device, free):
    """A GPU with only some bytes `free` is this one, with a tensor that takes the rest."""
    source, path, watch = folder_of(size), tmp_path / "m.gguf", Stopwatch()
    torch.cuda.empty_cache()
    taken = torch.empty(
        max(0, torch.cuda.mem_get_info()[0] - free) if free else 0, dtype=torch.uint8, device="cuda"
    )
    torch.cuda.reset_peak_memory_stats()
    options = {"quantize": "Q4_K_M", "calibration": True, "device": device, "sync": False, "progress": watch}
    report = benchmark.pedantic(apr.convert, (source, path), options, rounds=1)
    path.unlink()
    assert any("runs on cuda" in note for note in report.notes) == (device == "cuda")
    peak = torch.cuda.max_memory_allocated() - len(taken)
    writing = watch.seconds(Activity.SAMPLING)
    print(
        f"{size}, {device}: {report.seconds:.0f} s, {writing:.0f} s of it writing; {peak:,} bytes on the GPU"
    )
