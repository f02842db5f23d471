"""Tiny random models that transformers builds and saves. test_families.py proves each row of TINY."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file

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
    differs: tuple = ()  # globs of keys and tensors in which we depart from the converter; say why
    converter_options: tuple = ()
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

GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2,
}
GRANITE_EXPERTS = GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2, "attention_bias": True}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 64, "shared_intermediate_size": 32}
GRANITE4_DENSE = GRANITE | MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 32}
HYBRID, ATTENTION = ({"layer_types": [first, "attention"]} for first in ("mamba", "attention"))
WITH_ROPE = {"position_embedding_type": "rope"}
# The converter turns RoPE on or off by the presence of Mamba layers, whatever the config says.
ROPE_SWITCH = ("*.rope.scaling.finetuned",)

QWEN35 = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention"] * 2 + ["full_attention"],
}
QWEN35 |= {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
QWEN35_EXPERTS = QWEN35 | {"intermediate_size": None, "num_experts": 5, "num_experts_per_tok": 2}
QWEN35_EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48}
MROPE = {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
QWEN35_VISION = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
    }
}

GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 24, "vocab_size_per_layer_input": 928}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_ALL = GEMMA4 | {
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_ALL |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 5.0}
GEMMA4_ALL |= {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_VISION = {
    "vision_config": {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "position_embedding_size": 16,
    }
}


def published_layer_types(folder):
    """Granite 4 is published with older names for them, and the converter knows only those."""
    text = (folder / "config.json").read_text()
    text = text.replace("linear_attention", "mamba").replace("full_attention", "attention")
    (folder / "config.json").write_text(text)


def suppress_tokens(folder):
    (folder / "generation_config.json").write_text('{"suppress_tokens": [4, 7]}')


def add_qwen_prediction_layer(folder):
    """transformers builds none, so it is a copy of the last layer, with its own projection and norms."""
    weights, generator = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    layer = {
        name.partition("layers.2.")[2]: values for name, values in weights.items() if "layers.2." in name
    }
    weights |= {f"mtp.layers.0.{name}": -values for name, values in layer.items()}
    shapes = {"fc": (64, 128), "norm": 64, "pre_fc_norm_embedding": 64, "pre_fc_norm_hidden": 64}
    weights |= {f"mtp.{name}.weight": generator.random(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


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
    "qwen35": Tiny(
        "qwen3_5_text",
        "qwen35",
        QWEN35 | TIED | {"linear_num_value_heads": 2} | rope(),
        converter_options=("--no-mtp",),
    ),
    "qwen35-all": Tiny(
        "qwen3_5",
        "qwen35",
        QWEN35 | rope("yarn", factor=4.0, original_max_position_embeddings=128, **MROPE),
        multimodal=QWEN35_VISION,
        edit=add_qwen_prediction_layer,
    ),
    "qwen35moe": Tiny(
        "qwen3_5_moe_text", "qwen35", QWEN35_EXPERTS | rope(**MROPE), edit=add_qwen_prediction_layer
    ),
    "qwen35moe-fused": Tiny(
        "qwen3_5_moe",
        "qwen35",
        QWEN35_EXPERTS | rope(**MROPE),
        multimodal=QWEN35_VISION,
        fused=True,
        edit=add_qwen_prediction_layer,
    ),
    "gemma4": Tiny("gemma4_text", "gemma4", GEMMA4 | {"hidden_size_per_layer_input": 0}, tolerance=GELU),
    "gemma4-all": Tiny("gemma4", "gemma4", GEMMA4_ALL, multimodal=GEMMA4_VISION, tolerance=GELU),
    "gemma4-unified": Tiny(
        "gemma4_unified", "gemma4", GEMMA4, multimodal={}, edit=suppress_tokens, tolerance=GELU
    ),
    "granite": Tiny("granite", "llama-bpe", GRANITE | BIASES | TIED | rope("linear", factor=2.0)),
    "granitemoe": Tiny("granitemoe", "qwen2", GRANITE_EXPERTS | rope()),
    "granitemoe-shared": Tiny(
        "granitemoeshared", "qwen2", GRANITE_EXPERTS | {"shared_intermediate_size": 32} | YARN
    ),
    "granite4-dense": Tiny(
        "granitemoehybrid",
        "qwen2",
        GRANITE4_DENSE | ATTENTION | WITH_ROPE | rope(),
        edit=published_layer_types,
    ),
    "granitehybrid": Tiny(
        "granitemoehybrid",
        "qwen2",
        GRANITE4_DENSE | HYBRID | TIED | rope(),
        edit=published_layer_types,
    ),
    "granitehybrid-all": Tiny(
        "granitemoehybrid",
        "qwen2",
        GRANITE_EXPERTS | MAMBA | HYBRID | WITH_ROPE | {"mamba_n_groups": 2} | YARN,
        edit=published_layer_types,
        differs=ROPE_SWITCH,
    ),
    "granite4-nope": Tiny(
        "granitemoehybrid",
        "qwen2",
        GRANITE_EXPERTS | MAMBA | ATTENTION | rope(),
        edit=published_layer_types,
        differs=("general.architecture", "granitemoe.*"),  # The converter would switch RoPE on.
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
