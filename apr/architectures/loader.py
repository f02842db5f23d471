"""The keys that llama.cpp's loader acts on, for each architecture that apr restores from GGUF.

Keys lack the architecture's prefix. llama.cpp ignores any that are not listed here.
"""

import math
from typing import Any

from apr.architectures import keys as key
from apr.architectures.layer_patterns import (
    INDEXER_LAYERS,
    INTERVAL,
    PATTERNS,
    RECURRENT,
    WINDOW_PATTERN,
    count_layers,
    layers_with_indexer,
)
from apr.errors import FormatError
from apr.metadata.gguf_values import Keys, lookup

_SCALING, _FACTOR, _OLD_FACTOR = "rope.scaling.type", "rope.scaling.factor", "rope.scale_linear"
_ORIGINAL_CONTEXT, _ATTENTION_FACTOR = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_LOG_MULTIPLIER, _TEMPERATURE = "rope.scaling.yarn_log_multiplier", "attention.temperature_scale"
_BASE, _LOCAL_BASE, _SECTIONS = "rope.freq_base", "rope.freq_base_swa", "rope.dimension_sections"
_GROUPS, _GROUPS_USED = "expert_group_count", "expert_group_used_count"
_EXPERT_SCALE = "expert_weights_scale"
_USES_ROPE, _OUTPUT_WIDTH = "rope.scaling.finetuned", "embedding_length_out"
_TEMPERATURE_LENGTH = "attention.temperature_length"
_INDEXER_BLOCKS = "attention.compress_ratios"
_CLAMP, _SHARED_CLAMP = "swiglu_clamp_exp", "swiglu_clamp_shexp"
# In these, a file may count layers for multi-token prediction, and lack them.
_MAY_LACK_LAYERS = (
    *("deepseek2", "glm-dsa", "glm4moe", "glm5-next"),
    *("qwen35", "qwen35moe", "qwen3next", "qwen4exp"),
)
_BETAS = {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0}
_SLIDING_HEAD_KEYS = {f"{full}_swa": full for full in (key.HEAD, key.VALUE_HEAD, key.ROTATED)}
_LONGEST_LIST = 512

# Each table gives llama.cpp's value for an absent key. A 0 may stand for one that other keys imply.
_FOLLOWED = {
    **dict.fromkeys((key.LAYERS, key.MTP_LAYERS, key.CONTEXT, key.WIDTH, key.HEADS, key.KV_HEADS), 0),
    **dict.fromkeys((key.HEAD, key.VALUE_HEAD, key.ROTATED, *_SLIDING_HEAD_KEYS), 0),
    **dict.fromkeys((key.EXPERTS, key.EXPERTS_USED, _GROUPS, _GROUPS_USED), 0),
    _BASE: 1e4,
    _SCALING: "linear",
    _FACTOR: 0,
    _OLD_FACTOR: 0,
    _ORIGINAL_CONTEXT: 0,
    _ATTENTION_FACTOR: 1.0,
}
# No config can say these, so any other value is refused.
_REFUSED = {
    "attention.causal": True,
    "classifier.output_labels": None,
    "classifier_free_guidance": False,
    "decision.labels": None,
    "rope.section_order": "tyxz",
    _OUTPUT_WIDTH: 0,
}
HARMLESS = {
    *(key.INNER, key.VOCABULARY),  # The tensors' shapes are checked against these.
    *("classifier.activation", "classifier.pooling_type"),  # They need a classifier's tensors.
    *("deepstack_mapping", "n_deepstack_layers", "ple.image_token_id"),  # They concern images alone.
    *("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes"),  # They come back as tensors.
    "rope.scaling.alpha",  # Only other architectures use it.
}

_RMS = {key.RMS_EPSILON: 0}
_WINDOWS = _RMS | {key.WINDOW: 0, WINDOW_PATTERN: 0}
_SSM = dict.fromkeys((key.SSM_KERNEL, key.SSM_STATE, key.SSM_GROUPS, key.SSM_HEADS, key.SSM_INNER), 0)
_DELTA_NET = _RMS | _SSM | {RECURRENT: 0, INTERVAL: 0}
_QWEN35 = _DELTA_NET | {_SECTIONS: 0}
_WITH_SHARED = {key.EXPERT_INNER: 0, key.SHARED_INNER: 0}
_INDEXER = dict.fromkeys((key.INDEXER_HEADS, key.INDEXER_HEAD, key.INDEXER_TOKENS), 0)
_NGRAMS = ("layers", "ngram_size", "heads_per_ngram", "conv_kernel", "eos_token_id")
_GRANITE = _RMS | dict.fromkeys(("attention.scale", "embedding_scale", "residual_scale", "logit_scale"), 0)
_GRANITE |= {key.SHARED_INNER: 0}
_MIXTURE = _RMS | dict.fromkeys((key.EXPERT_INNER, "expert_shared_count", key.DENSE_LAYERS), 0)
_MIXTURE |= {_EXPERT_SCALE: 0, "expert_weights_norm": False, key.GATING: 0}
_LATENT_SIZES = ("q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla")
_LATENT = _MIXTURE | {f"attention.{name}": 0 for name in _LATENT_SIZES}
_DEEPSEEK = _LATENT | {_LOG_MULTIPLIER: 0, _TEMPERATURE: 0, _TEMPERATURE_LENGTH: 0}
_HYPER: dict[str, Any] = {
    f"hyper_connection.{name}": 0 for name in ("count", "sinkhorn_iterations", "epsilon")
}
_HYPER |= _INDEXER | {_CLAMP: 0, _SHARED_CLAMP: None}
_NEMOTRON = _RMS | _SSM | _WITH_SHARED | {key.EPSILON: 0, "moe_latent_size": 0}
_NEMOTRON |= {_EXPERT_SCALE: 0, "expert_weights_norm": False}
_CONVOLUTION = _RMS | {"shortconv.l_cache": 0}
_OWN: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("llama", "phi3", "qwen2", "qwen3", "smollm3"), _RMS),
    **dict.fromkeys(("deepseek2", "mistral4"), _DEEPSEEK),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _NEMOTRON),
    "deepseek4": {
        **{each: default for each, default in _MIXTURE.items() if each != key.DENSE_LAYERS},
        **_HYPER,
        **dict.fromkeys((key.WINDOW, _INDEXER_BLOCKS, "hash_layer_count", "attention.q_lora_rank"), 0),
        **dict.fromkeys(("attention.output_group_count", "attention.output_lora_rank"), 0),
        "attention.compress_rope_freq_base": 0,
    },
    "gemma2": {
        **_WINDOWS,
        key.WINDOW: 4096,
        _LOCAL_BASE: 0,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    "gemma3": _WINDOWS | {_LOCAL_BASE: 1e4, "final_logit_softcapping": 0},
    "gemma4": {
        **_WINDOWS,
        _LOCAL_BASE: 1e4,
        "final_logit_softcapping": 30.0,
        key.EXPERT_INNER: 0,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
    },
    "glm-dsa": _LATENT | _INDEXER | {_SECTIONS: 0, INDEXER_LAYERS: 0},
    "glm4moe": _MIXTURE | {_SECTIONS: 0},
    "glm5-next": {
        **(_LATENT | _HYPER),
        **dict.fromkeys((key.EPSILON, key.SSM_KERNEL, INDEXER_LAYERS, "attention.indexer.kpool"), 0),
        "attention.indexer.kpool_select_tail": True,
        "kda.head_dim": 0,
        "kda.gate_lower_bound": None,
    },
    "gpt-oss": _WINDOWS | {_LOCAL_BASE: 0, key.EXPERT_INNER: 0},
    "gpt2": {key.EPSILON: 0},
    "granite": _GRANITE | {_USES_ROPE: True},
    "granitehybrid": _GRANITE | _SSM | {_USES_ROPE: True},
    "granitemoe": _GRANITE,
    "lfm2": _CONVOLUTION | {"decision.block_count": 0, key.WINDOW: 0},
    "lfm2moe": _CONVOLUTION | {key.DENSE_LAYERS: 0, key.EXPERT_INNER: 0, key.GATING: 0},
    "lfm3": _CONVOLUTION | _WINDOWS | {_LOCAL_BASE: 0},
    "minimax-m2": _RMS | {key.EXPERT_INNER: 0, key.GATING: 0},
    "mistral3": _RMS | _BETAS | {_LOG_MULTIPLIER: 0, _TEMPERATURE: 0, "realtime_delay_tokens": 0},
    "muse-glimmer": _WINDOWS | {_LOCAL_BASE: 0, "final_logit_softcapping": 30.0, "logit_scale": 0},
    "olmo2": _WINDOWS,
    "qwen3moe": _RMS | {key.EXPERT_INNER: 0},
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35 | _WITH_SHARED,
    "qwen3next": _DELTA_NET | _WITH_SHARED,
    "qwen3vl": _RMS | {_SECTIONS: 0},
    "qwen3vlmoe": _RMS | {_SECTIONS: 0, key.EXPERT_INNER: 0},
    "qwen4exp": {
        **(_QWEN35 | _WITH_SHARED | _INDEXER),
        **dict.fromkeys(("hyper_connection.count", "hyper_connection.low_rank", _INDEXER_BLOCKS), 0),
        **dict.fromkeys(("embedding_length_per_layer_input", *(f"ple.{name}" for name in _NGRAMS)), 0),
    },
}


def without_prefix(keys: Keys, architecture: str) -> Keys:
    """Return the keys under an architecture's name, without that prefix."""
    prefix = f"{architecture}."
    return {name.removeprefix(prefix): value for name, value in keys.items() if name.startswith(prefix)}


def defaults_of(name: str) -> dict[str, Any]:
    """Return the keys that change what llama.cpp computes for an architecture, with their defaults."""
    return _FOLLOWED | _REFUSED | _OWN[name]


def gating_of(name: str, keys: Keys) -> int:
    """Return the function that scores the experts. Without its key, llama.cpp goes by the model."""
    if stated := lookup(keys, key.GATING, int, 0):
        return int(stated)
    if name in ("deepseek2", "mistral4"):
        is_glm = count_layers(keys)[0] in (47, 48) and lookup(keys, key.VOCABULARY, int, 0) == 154880
        return key.SIGMOID if is_glm else key.SOFTMAX
    return key.SIGMOID if name in ("glm-dsa", "glm4moe", "glm5-next") else 0


def is_deepseek_lite(layers: int, vocabulary: int | None) -> bool:
    """Return whether llama.cpp takes a deepseek2 model of these sizes for one that has no q_lora_rank."""
    return layers in (26, 27) or (layers, vocabulary) == (48, 128256)


def first_difference(name: str, ours: Keys, theirs: Keys) -> tuple[str, Any, Any] | None:
    """Return a key that makes llama.cpp run the same tensors differently, with its two values, or None."""
    first, second = _as_loaded(name, ours), _as_loaded(name, theirs)
    for each in defaults_of(name):
        if not is_close(first.get(each), second.get(each)):
            return each, first.get(each), second.get(each)
    return None


def is_close(first: Any, second: Any) -> bool:
    """Return whether two values, or lists of them, differ by no more than rounding to float32 explains."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_close, first, second))
    if {type(first), type(second)} in ({float}, {float, int}):
        return math.isclose(first, second, rel_tol=2e-5)
    return bool(first == second)


def _as_loaded(name: str, keys: Keys) -> dict[str, Any]:
    """Return the settings that llama.cpp runs with, in a canonical form. Those with no effect are cleared."""
    values = {each: _read(keys, each, default) for each, default in defaults_of(name).items()}
    if name.startswith("nemotron_h"):
        values[key.RMS_EPSILON] = values[key.RMS_EPSILON] or values[key.EPSILON]
    _resolve_heads(values)
    _resolve_layers(name, keys, values)
    _resolve_experts(name, keys, values)
    _resolve_rope(name, keys, values)
    return {each: _collapsed(value) for each, value in values.items()}


def _read(keys: Keys, name: str, default: Any) -> Any:
    if name not in keys:
        return default
    if (keys[name].length or 0) > _LONGEST_LIST:
        raise FormatError(f"the key {name!r} may list {_LONGEST_LIST} values, found {keys[name].length:,}")
    return keys[name].decode()


def _collapsed(value: Any) -> Any:
    """Return the one value of a list that repeats it for every layer, and any other value as it is."""
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def _resolve_heads(values: dict[str, Any]) -> None:
    implied = values[key.WIDTH] // _collapsed(values[key.HEADS])
    values[key.KV_HEADS] = values[key.KV_HEADS] or values[key.HEADS]
    values[key.HEAD] = values[key.HEAD] or implied
    values[key.VALUE_HEAD] = values[key.VALUE_HEAD] or implied
    values[key.ROTATED] = values[key.ROTATED] or values[key.HEAD]
    for sliding, full in _SLIDING_HEAD_KEYS.items():
        values[sliding] = values[sliding] or values[full]
    if values[_OUTPUT_WIDTH] == values[key.WIDTH]:
        values[_OUTPUT_WIDTH] = 0


def _resolve_layers(name: str, keys: Keys, values: dict[str, Any]) -> None:
    layers, _ = count_layers(keys)
    if name in _MAY_LACK_LAYERS:
        values |= {key.LAYERS: layers, key.MTP_LAYERS: 0}
    for each in (_INDEXER_BLOCKS, key.KV_HEADS):
        if isinstance(values.get(each), list):
            values[each] = values[each][:layers]
    if name == "deepseek4":  # llama.cpp derives this from the number of streams.
        values[_OUTPUT_WIDTH] = 0
    if INDEXER_LAYERS in values:
        values[INDEXER_LAYERS] = layers_with_indexer(name, keys)
    if pattern := PATTERNS.get(name):
        del values[pattern.period_key]
        values[pattern.list_key] = pattern.flags(keys)[:layers]
    if not values.get(key.WINDOW) or _collapsed(values.get(WINDOW_PATTERN)) is False:
        values |= dict.fromkeys((key.WINDOW, WINDOW_PATTERN, _LOCAL_BASE, *_SLIDING_HEAD_KEYS))
    elif name in ("gemma2", "gpt-oss", "muse-glimmer"):
        values[_LOCAL_BASE] = values[_LOCAL_BASE] or values[_BASE]


def _resolve_experts(name: str, keys: Keys, values: dict[str, Any]) -> None:
    if not values[key.EXPERTS]:
        values |= dict.fromkeys((key.EXPERT_INNER, key.SHARED_INNER))
    if values[_GROUPS] in (0, 1, values[_GROUPS_USED]):
        values |= {_GROUPS: 1, _GROUPS_USED: 1}
    if key.GATING in values:
        values[key.GATING] = gating_of(name, keys)
    if _CLAMP in values and _SHARED_CLAMP not in keys:
        values[_SHARED_CLAMP] = values[_CLAMP]
    if _EXPERT_SCALE in values:
        values[_EXPERT_SCALE] = values[_EXPERT_SCALE] or 1.0


def _resolve_rope(name: str, keys: Keys, values: dict[str, Any]) -> None:
    factor = lookup(keys, _FACTOR, float, lookup(keys, _OLD_FACTOR, float, 0.0)) or 1.0
    # The sliding layers of these two apply the factor even where the type of scaling is "none".
    if factor == 1 or (values[_SCALING] == "none" and name not in ("gemma2", "gpt-oss")):
        values[_SCALING], factor = "none", 1.0
    values |= {_FACTOR: factor, _OLD_FACTOR: None}
    values[_ORIGINAL_CONTEXT] = values[_ORIGINAL_CONTEXT] or values[key.CONTEXT]
    if values[_SCALING] != "yarn":
        values |= dict.fromkeys((_LOG_MULTIPLIER, *_BETAS))
        if name != "phi3" and not values.get(_TEMPERATURE):  # LongRoPE and the temperature use it too.
            del values[_ORIGINAL_CONTEXT]
    elif name == "mistral3":
        divisor = 1 + 0.1 * max(lookup(keys, _LOG_MULTIPLIER, float, 0.0), 0) * math.log(max(factor, 1))
        values[_ATTENTION_FACTOR] = lookup(keys, _ATTENTION_FACTOR, float, 1.0) / divisor
        values[_LOG_MULTIPLIER] = min(values[_LOG_MULTIPLIER], 0)
    if name == "glm4moe" and isinstance(values[_SECTIONS], list):
        values[_SECTIONS] = values[_SECTIONS][3:]  # In a text, the first three axes have the same position.
    if name in ("qwen3vl", "qwen3vlmoe"):  # The family checks that they leave a text's RoPE plain.
        del values[_SECTIONS]
    if not values.get(_TEMPERATURE):
        values[_TEMPERATURE_LENGTH] = None
    if name in ("glm5-next", "gpt2", "nemotron_h", "nemotron_h_moe") or values.get(_USES_ROPE) is False:
        values |= {each: None for each in values if each.startswith("rope.") and each != _USES_ROPE}
