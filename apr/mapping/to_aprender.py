"""The metadata from which aprender's inference engine builds a model: architecture, sizes and tokenizer."""

from dataclasses import replace
from typing import Any

import msgspec

from apr.constants import MAX_METADATA_SIZE
from apr.errors import FormatError, LimitError, UnsupportedError, check_limit
from apr.formats.huggingface.config import CONFIG, Files, Settings
from apr.mapping.to_gguf import has_gguf_names
from apr.tensors.source import Source
from apr.tokenizers.export import tokenizer_keys

# The engine's keys, each with its usual names in config.json.
_COUNTS = {
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "num_layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "num_heads": ("num_attention_heads", "n_head", "num_heads"),
    "num_kv_heads": ("num_key_value_heads",),
    "vocab_size": ("vocab_size",),
    "intermediate_size": ("intermediate_size", "n_inner", "ffn_dim"),
    "max_position_embeddings": ("max_position_embeddings", "n_positions"),
    "head_dim": ("head_dim",),
    "num_experts": ("num_experts", "num_local_experts"),
    "num_experts_per_tok": ("num_experts_per_tok",),
    "moe_intermediate_size": ("moe_intermediate_size",),
}
_NUMBERS = {
    "rope_theta": ("rope_theta",),
    "rms_norm_eps": ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"),
}
_REQUIRED = ("architecture", "hidden_size", "num_layers", "num_heads", "intermediate_size", "vocab_size")

# In Hugging Face's row order, these models' RoPE pairs the two halves of each head. Unless it is told so,
# the engine assumes GGUF's order, which for a llama pairs neighbouring rows.
_ROPE_ON_HALVES = ("llama", "mistral", "mixtral", "granite", "olmo", "smollm3", "qwen2", "qwen3")
_HALVES = 2

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight")
_TOKENIZER_KEYS = {
    "tokenizer.ggml.tokens": "tokenizer.vocabulary",
    "tokenizer.ggml.model": "tokenizer.model_type",
    "tokenizer.ggml.pre": "tokenizer.pre_type",
    "tokenizer.ggml.merges": "tokenizer.merges",
    "tokenizer.ggml.scores": "tokenizer.scores",
    "tokenizer.ggml.token_type": "tokenizer.token_type",
    "tokenizer.ggml.bos_token_id": "tokenizer.bos_token_id",
    "tokenizer.ggml.eos_token_id": "tokenizer.eos_token_id",
    "tokenizer.ggml.padding_token_id": "tokenizer.padding_token_id",
    "tokenizer.ggml.add_bos_token": "tokenizer.add_bos_token",
    "tokenizer.chat_template": "tokenizer.chat_template",
}
_LARGEST_TOKENIZER = MAX_METADATA_SIZE * 15 // 16  # leaves room for the other keys


def to_aprender(source: Source) -> Source:
    """The source with the engine's keys in its `custom` metadata. A key that it already has is kept.

    v2 also stores models that the engine cannot run, so a key that cannot be made is a note, not an error.
    """
    if has_gguf_names(source):
        return source
    files, keys = Files(source.files), dict[str, Any]()
    try:
        config = Settings(files.json(CONFIG, dict[str, Any]))
        keys |= _model_keys(config, source)
        if missing := [key for key in _REQUIRED if key not in keys]:
            raise FormatError(f"{CONFIG} gives no {', '.join(missing)}")
        if (scaling := _rope_scaling(config)) != "default":
            source = source.noting(f"v2 has no key for {scaling!r:.40} RoPE scaling, so the engine omits it")
        keys |= _tokenizer_keys(files, config, keys["architecture"], keys["vocab_size"])
    except (FormatError, LimitError, UnsupportedError) as error:
        source = source.noting(f"the metadata lacks keys that aprender's inference engine needs: {error}")
    return replace(source, metadata=replace(source.metadata, custom=keys | source.metadata.custom))


def _model_keys(config: Settings, source: Source) -> dict[str, Any]:
    config = Settings(config.section("rope_parameters"), config.values)  # where transformers 5 has the base
    keys: dict[str, Any] = {}
    if isinstance(model_type := config.get("model_type"), str):
        keys["architecture"] = keys["hf_model_type"] = model_type
    match config.get("architectures"):
        case [str(class_name), *_]:
            keys["hf_architecture"] = class_name
    for table, read in ((_COUNTS, config.count), (_NUMBERS, config.number)):
        for key, names in table.items():
            if name := next(filter(config.get, names), None):
                keys[key] = read(name)
    for name, tensor in source.tensors.items():
        if name.endswith(_EMBEDDINGS) and len(tensor.shape) == 2:
            keys["vocab_size"] = tensor.shape[0]  # Embeddings get resized while the config stays as it was.
    if model_type == "gpt2" and "hidden_size" in keys:
        keys.setdefault("intermediate_size", 4 * keys["hidden_size"])
    if model_type in _ROPE_ON_HALVES:
        keys["rope_type"] = _HALVES
    return keys


def _rope_scaling(config: Settings) -> object:
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    return rope.get("rope_type") or rope.get("type") or "default"


def _tokenizer_keys(files: Files, config: Settings, architecture: str, size: int) -> dict[str, Any]:
    check_limit("the vocabulary's size", size, _LARGEST_TOKENIZER // len('"a",'))
    exported = tokenizer_keys(files, config, architecture, size, [])
    keys = {ours: exported[name].decode() for name, ours in _TOKENIZER_KEYS.items() if name in exported}
    if not keys.keys() & {"tokenizer.merges", "tokenizer.scores"}:
        raise UnsupportedError("the engine tokenizes by merges or scores, and this tokenizer has neither")
    keys["tokenizer.vocab_size"] = size
    if "tokenizer.chat_template" in keys:
        keys["chat_template"] = keys["tokenizer.chat_template"]
    check_limit("the tokenizer's size in bytes", len(msgspec.json.encode(keys)), _LARGEST_TOKENIZER)
    return keys
