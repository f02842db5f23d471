"""Adds the metadata from which aprender's inference engine builds a model: architecture, sizes, tokenizer."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from apr.architectures import FAMILIES
from apr.architectures import keys as gguf
from apr.architectures.decoder import Decoder
from apr.architectures.loader import first_difference, without_prefix
from apr.architectures.model_types import APRENDER_DECODERS
from apr.architectures.pooling import POOLING
from apr.architectures.rope import BASE, ORIGINAL_CONTEXT, rope_settings
from apr.architectures.tokenizer import tokenizer_keys
from apr.constants import MAX_METADATA_SIZE
from apr.errors import FormatError, LimitError, UnsupportedError, check_limit
from apr.formats.huggingface.config import CONFIG, Files, Settings
from apr.mapping.export import export_architecture
from apr.mapping.families import family_of_config
from apr.tensors.source import Source

# Each of the engine's keys has these usual names in config.json.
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

# These keys of the engine stand for GGUF's. Any other GGUF key must have no effect, since v2 cannot hold it.
_OF_GGUF = {
    "num_layers": gguf.LAYERS,
    "max_position_embeddings": gguf.CONTEXT,
    "hidden_size": gguf.WIDTH,
    "intermediate_size": gguf.INNER,
    "num_heads": gguf.HEADS,
    "num_kv_heads": gguf.KV_HEADS,
    "head_dim": gguf.HEAD,
    "num_experts": gguf.EXPERTS,
    "num_experts_per_tok": gguf.EXPERTS_USED,
    "moe_intermediate_size": gguf.EXPERT_INNER,
    "rope_theta": BASE,
    "rms_norm_eps": gguf.RMS_EPSILON,
}
_ALSO_HELD = (gguf.VALUE_HEAD, gguf.EPSILON, ORIGINAL_CONTEXT)  # The last has no effect without a scaling.
_INCOMPLETE = "the metadata lacks keys that aprender's inference engine needs"
_GENERATES = ("ForCausalLM", "LMHeadModel")

# In Hugging Face's row order, RoPE pairs the two halves of each head. Unless it is told so, the engine
# assumes GGUF's order, which for a llama pairs neighbouring rows.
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
_LARGEST_TOKENIZER = MAX_METADATA_SIZE * 15 // 16  # This leaves room for the other keys.


def to_aprender(source: Source) -> Source:
    """Add the engine's keys to the source's `custom` metadata. A key that it already has is kept.

    A model that the engine would run wrongly from these keys is an error. One that it cannot build at all is
    stored, since v2 holds any tensors.
    """
    files = Files(source.files)
    try:
        config = Settings(files.json(CONFIG, dict[str, Any]))
    except FormatError as error:
        return source.noting(f"{_INCOMPLETE}: {error}")
    keys = _model_keys(config, source)
    keys |= _checked_keys(keys, source, files)
    try:
        if missing := [key for key in _REQUIRED if key not in keys]:
            raise FormatError(f"{CONFIG} gives no {', '.join(missing)}")
        keys |= _tokenizer_keys(files, config, keys["architecture"], keys["vocab_size"])
    except (FormatError, LimitError, UnsupportedError) as error:
        source = source.noting(f"{_INCOMPLETE}: {error}")
    return replace(source, metadata=replace(source.metadata, custom=keys | source.metadata.custom))


def _checked_keys(stated: dict[str, Any], source: Source, files: Files) -> dict[str, Any]:
    """Return a decoder's keys from its GGUF form, which has transformers' defaults and shows each setting."""
    config, model_type = files.json(CONFIG, dict[str, Any]), stated.get("architecture")
    if model_type not in APRENDER_DECODERS:
        is_decoder = any(
            model_type in each.model_types and issubclass(each.load(), Decoder) for each in FAMILIES
        )
        if is_decoder or stated.get("hf_architecture", "").endswith(_GENERATES):
            raise _refusal(f"a {model_type!r:.40} model, only those of {', '.join(APRENDER_DECODERS)}")
        if (scaling := rope_settings(Settings(config)).get("rope_type")) != "default":
            raise _refusal(f"its RoPE scaling, {scaling!r:.40}")
        return {}
    try:
        architecture, settings = family_of_config(config)
        exported, tensors = export_architecture(architecture, settings, source, files, may_decode=True)
    except UnsupportedError as error:
        raise _refusal(f"this model, for the reason that GGUF cannot: {error}") from None
    own = without_prefix(exported, architecture.name)
    held = {key: value for key, value in own.items() if key in (*_OF_GGUF.values(), *_ALSO_HELD)}
    if (scaling := rope_settings(settings).get("rope_type")) != "default":
        raise _refusal(f"its RoPE scaling, {scaling!r:.40}")
    if POOLING in own:
        raise _refusal("its pooling")
    if any(name.endswith(".ffn_gate.bias") for name in tensors):
        raise _refusal("the biases of its gates")
    if difference := first_difference(architecture.name, own, held):
        raise _refusal(f"its {difference[0]} of {difference[1]!r:.40}")
    keys = {ours: own[key].decode() for ours, key in _OF_GGUF.items() if key in own}
    return keys | ({"rope_type": _HALVES} if "rope_theta" in keys else {})


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"the v2 layout cannot describe {what}. aprender's inference engine would run it wrongly. "
        "A streamed .apr file holds all of it, and v2 takes the weights alone if you name their file"
    )


def _model_keys(config: Settings, source: Source) -> dict[str, Any]:
    config = Settings(config.section("rope_parameters"), config.values)  # rope_theta may be in either.
    keys: dict[str, Any] = {}
    if isinstance(model_type := config.get("model_type"), str):
        keys["architecture"] = keys["hf_model_type"] = model_type
    match config.get("architectures"):
        case [str(class_name), *_]:
            keys["hf_architecture"] = class_name
    for table, read in ((_COUNTS, config.count), (_NUMBERS, config.number)):
        for key, names in table.items():
            if name := next(filter(config.get, names), None):
                with suppress(FormatError):  # A vision model, say, may list a number for each stage.
                    keys[key] = read(name)
    for name, tensor in source.tensors.items():
        if name.endswith(_EMBEDDINGS) and len(tensor.shape) == 2:
            keys["vocab_size"] = tensor.shape[0]  # Embeddings get resized while the config stays as it was.
    return keys


def _tokenizer_keys(files: Files, config: Settings, architecture: str, size: int) -> dict[str, Any]:
    check_limit("the vocabulary's size", size, _LARGEST_TOKENIZER // len('"a",'))
    exported = tokenizer_keys(files, config, architecture, size, [], usual_form=True)
    keys = {ours: exported[name].decode() for name, ours in _TOKENIZER_KEYS.items() if name in exported}
    if not keys.keys() & {"tokenizer.merges", "tokenizer.scores"}:
        raise UnsupportedError("the engine tokenizes by merges or scores, and this tokenizer has neither")
    keys["tokenizer.vocab_size"] = size
    if "tokenizer.chat_template" in keys:
        keys["chat_template"] = keys["tokenizer.chat_template"]
    check_limit("the tokenizer's size in bytes", len(msgspec.json.encode(keys)), _LARGEST_TOKENIZER)
    return keys
