"""Tiny random models that transformers builds and saves. test_families.py proves each row of TINY."""

import copy
from collections.abc import Callable
from typing import NamedTuple

from tests.mapping.tiny_tokenizers import save_tokenizer

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "vocab_size": 928,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


class Tiny(NamedTuple):
    model_type: str
    tokenizer: str
    settings: dict  # beside SIZES; in a multimodal model, those of its text_config
    multimodal: dict | None = None  # the outer config's settings
    fused: bool = False  # save tensors as transformers holds them, not as the published checkpoints do
    edit: Callable | None = None  # changes the saved folder
    differs: tuple = ()  # keys and tensors in which we depart from the converter; say why beside the row
    tolerance: float = 1e-4  # of llama.cpp's logits


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 30000.0, **settings}}


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
LLAMA3 = rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=128
)
TIED = {"tie_word_embeddings": True}
BIASES = {"attention_bias": True, "mlp_bias": True}
GELU = 2e-3  # ggml looks GELU up in a table of float16.
# From a tokenizer.json, the converter gives all pieces one score, types <unk> as control, and pads nothing.
FROM_JSON = ("tokenizer.ggml.scores", "tokenizer.ggml.token_type", "tokenizer.ggml.tokens")

TINY = {
    "llama3": Tiny("llama", "llama-bpe", {"head_dim": 32} | LLAMA3),
    "llama2": Tiny("llama", "sentencepiece", rope("linear", factor=2.0)),
    "llama-biases": Tiny("llama", "sentencepiece-json", BIASES | rope(), differs=FROM_JSON),
    "mistral": Tiny("mistral", "tekken", {"sliding_window": None} | rope()),
    "qwen2": Tiny("qwen2", "qwen2", TIED | rope()),
    "qwen2-yarn": Tiny("qwen2", "qwen2", YARN),
    "qwen3": Tiny("qwen3", "qwen2", {"head_dim": 32} | rope()),
    "qwen3-yarn": Tiny(
        "qwen3",
        "qwen2",
        {"head_dim": 16}
        | rope("yarn", factor=4.0, attention_factor=1.5, original_max_position_embeddings=128),
    ),
    "gpt2": Tiny(
        "gpt2",
        "qwen2",
        {"n_ctx": 512, "intermediate_size": None, "num_key_value_heads": None},
        tolerance=GELU,
    ),
}


def save_tiny_model(folder, tiny):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    settings = {
        name: value
        for name, value in (SIZES | tiny.settings).items()
        if value is not None or name not in SIZES
    }
    if tiny.multimodal is not None:
        settings = tiny.multimodal | {"text_config": settings}
    config = AutoConfig.for_model(tiny.model_type, **copy.deepcopy(settings))
    torch.manual_seed(0)
    model = (AutoModelForCausalLM if tiny.multimodal is None else AutoModelForImageTextToText).from_config(
        config
    )
    for name, values in model.state_dict().items():
        if values.is_floating_point():  # Large enough that attention matters, and no bias at 0 or norm at 1.
            values.normal_(1.0 if "norm" in name or "scal" in name else 0.0, 0.2)
    model.save_pretrained(folder, save_original_format=not tiny.fused)
    save_tokenizer(folder, tiny.tokenizer)
    if tiny.edit:
        tiny.edit(folder)
    return folder
