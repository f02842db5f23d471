"""Removes layers from a GGUF model, so that llama.cpp runs each of the others as before.

llama.cpp derives some settings from a layer's index or from the number of layers. If a key can override such
a setting, apr writes that key, and otherwise it refuses to prune. It also refuses unlisted architectures.
"""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from apr.architectures.keys import (
    DENSE_LAYERS,
    EXPERT_INNER,
    EXPERTS_USED,
    GATING,
    HEAD,
    HEADS,
    INNER,
    KV_HEADS,
    LAYERS,
    MTP_LAYERS,
    WIDTH,
    WINDOW,
    as_key,
    per_layer,
)
from apr.architectures.layer_patterns import PATTERNS, RECURRENT, WINDOW_PATTERN, Pattern, count_layers
from apr.architectures.loader import gating_of, is_deepseek_lite
from apr.errors import FormatError, UnsupportedError, UsageError
from apr.metadata.gguf_values import Keys, lookup, typed
from apr.tensors.ops import Decode, Join, Split
from apr.tensors.source import Tensor

_SHARED, _Q_RANK = "attention.shared_kv_layers", "attention.q_lora_rank"
_EXPERT_STEP = "interleave_moe_layer_step"
_LISTS = (
    *(INNER, HEADS, KV_HEADS, EXPERT_INNER, EXPERTS_USED, WINDOW_PATTERN, RECURRENT),
    *("attention.rope_pattern", "swiglu_clamp_exp", "swiglu_clamp_shexp"),
    *("xielu.alpha_n", "xielu.alpha_p", "xielu.beta", "xielu.eps"),
)
# These keys tie layers to a projector, to a head or to the names of tensors.
_TIES = ("deepstack_mapping", "decision.block_count", "prism.hadamard.version", "general.tensor_extra.name")
# Gemma 4's tensors that have a part for each layer, and the axis along which those lie.
_PER_LAYER_INPUTS = {"per_layer_token_embd.weight": 1, "per_layer_model_proj.weight": 0}

# The architectures that need nothing more than their lists and counts adjusted.
_PLAIN = """
    apertus arcee arctic bailingmoe bailingmoe2 bailingmoe3 bert bitnet bloom chameleon chatglm codeshell
    cogvlm dbrx deci deepseek deepseek2-ocr deepseek32 dots1 dream ernie4_5 eurobert exaone falcon falcon-h1
    gemma gemma4 glm4 glm4moe gpt2 gptneox granite granitehybrid granitemoe grok grovemoe hunyuan-dense
    hunyuan-moe hunyuan_vl hy_v3 internlm2 jais jais2 jamba jina-bert-v2 jina-bert-v3 kimi-linear lfm2
    lfm2moe llada llada-moe llama llama-embed maincoder mamba mamba2 mimo2 minicpm minimax-m2 mistral3 mpt
    nemotron nemotron_h nemotron_h_moe neo-bert nomic-bert olmo olmoe openelm orion paddleocr pangu-embedded
    phi2 phi3 phimoe plamo plamo2 plm qwen qwen2 qwen2moe qwen2vl qwen3 qwen3moe refact rnd1 rwkv6qwen2
    seed_oss stablelm starcoder starcoder2 step35 xverse
"""

_Trait = Callable[[Keys, int], object]  # computes a setting that llama.cpp derives from a layer's index


def _layer_count(keys: Keys) -> int:
    return count_layers(keys)[0]


def _ends_period(layer: int, period: int) -> bool:
    return period > 0 and (layer + 1) % period == 0


def _query_scale(layers_of_27b: int) -> _Trait:
    def scale(keys: Keys, _: int) -> int:
        implied: int = lookup(keys, WIDTH, int) // max(lookup(keys, HEADS, int), 1)
        return implied if _layer_count(keys) == layers_of_27b else lookup(keys, HEAD, int, implied)

    return scale


def _query_rank(keys: Keys, _: int) -> int:
    tokens = keys.get("tokenizer.ggml.tokens")
    vocabulary = lookup(keys, "vocab_size", int, tokens and tokens.length)
    return 0 if is_deepseek_lite(_layer_count(keys), vocabulary) else int(lookup(keys, _Q_RANK, int, 0))


def _llama4_layer(keys: Keys, layer: int) -> tuple[bool, bool]:
    rope_step = _layer_count(keys) if lookup(keys, WINDOW, int, None) == 0 else 4
    return _ends_period(layer, rope_step), _ends_period(layer, lookup(keys, _EXPERT_STEP, int))


def _ernie_has_experts(keys: Keys, layer: int) -> bool:
    return layer >= lookup(keys, DENSE_LAYERS, int, 0) and _ends_period(
        layer, lookup(keys, _EXPERT_STEP, int)
    )


def _nomic_has_experts(keys: Keys, layer: int) -> bool:
    period = lookup(keys, "moe_every_n_layers", int, 0)
    return bool(period > 0 and layer % period == 1)


def _smallthinker_lacks_rope(keys: Keys, layer: int) -> bool:
    return bool(lookup(keys, WINDOW, int, 0) and _layer_count(keys) != 4 and layer % 4 == 0)


def _rwkv_halvings(keys: Keys, layer: int) -> int:
    period = lookup(keys, "rescale_every_n_layers", int, 0)
    return int(period and layer // period)


def _deepstack(keys: Keys, layer: int) -> int:
    return min(layer, int(lookup(keys, "n_deepstack_layers", int, 0)))


_TRAITS: dict[str, tuple[str, _Trait]] = {
    **dict.fromkeys(("afmoe", "smollm3"), ("use of RoPE", lambda _, layer: _ends_period(layer, 4))),
    **dict.fromkeys(("arwkv7", "modern-bert", "rwkv7", "t5encoder"), ("tensors", lambda _, at: at == 0)),
    **dict.fromkeys(("deepseek2", "mistral4"), ("form of queries", _query_rank)),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), ("image features", _deepstack)),
    "baichuan": ("position encoding", lambda keys, _: (_layer_count(keys) == 32, _layer_count(keys) == 40)),
    "command-r": ("norms", lambda keys, _: _layer_count(keys) >= 64),
    "ernie4_5-moe": ("use of experts", _ernie_has_experts),
    "exaone4": ("window", lambda keys, _: _layer_count(keys) == 64),
    "gemma2": ("attention scale", _query_scale(46)),
    "gemma3": ("attention scale", _query_scale(62)),
    "llama4": ("use of RoPE and of experts", _llama4_layer),
    "nomic-bert-moe": ("use of experts", _nomic_has_experts),
    "rwkv6": ("scale", _rwkv_halvings),
    "smallthinker": ("use of RoPE", _smallthinker_lacks_rope),
}
# Qwen4-Exp has a pattern, but its table of n-grams and its indexers' blocks also go by layer.
PRUNABLE = frozenset({*_PLAIN.split(), *PATTERNS, *_TRAITS} - {"qwen4exp"})


def keys_after_pruning(keys: Keys, pruned: Collection[int]) -> Keys:
    """Return the keys that must change or be added when these layers are removed."""
    name = lookup(keys, "general.architecture", str)
    if name not in PRUNABLE:
        raise UnsupportedError(
            f"cannot prune a {name!r:.60} model: llama.cpp may run its other layers differently afterwards"
        )
    old = {key.removeprefix(f"{name}."): value for key, value in keys.items()}
    if tie := next((key for key in _TIES if key in old and any(old[key].stored)), None):
        raise UnsupportedError(f"cannot prune it: its key {tie!r} depends on the layers as they are")
    layers, predicting = count_layers(old)
    kept = [layer for layer in range(layers + predicting) if layer not in pruned]
    if max(pruned) >= layers + predicting or not kept or kept[0] >= layers:
        raise UsageError(
            f"--prune-layers must name some, but not all, of the layers from 0 to {layers + predicting - 1}"
        )
    changed = _new_counts(old, kept) | _shortened_lists(old, pruned) | _made_explicit(name, old)
    if pattern := _pattern_of(name, old):
        changed |= _pattern_keys(pattern, old, old | changed, kept)
    if lost := _cached_kinds(name, old) - _cached_kinds(name, old | changed):
        raise UnsupportedError(f"cannot prune all of its {min(lost)} layers: llama.cpp needs at least one")
    _check_traits(name, old, old | changed, kept)
    if name == "gemma4":
        _check_gemma4(old, old | changed, kept)
    return {key if key.startswith("xielu.") else f"{name}.{key}": value for key, value in changed.items()}


def _new_counts(keys: Keys, kept: Sequence[int]) -> Keys:
    """Return the number of layers that are kept, and how many are dense, predict tokens or share keys."""
    count = lookup(keys, LAYERS, int)
    counts = {LAYERS: len(kept)}
    if DENSE_LAYERS in keys:
        counts[DENSE_LAYERS] = sum(layer < lookup(keys, DENSE_LAYERS, int) for layer in kept)
    for key in (MTP_LAYERS, _SHARED):
        if key in keys:
            counts[key] = sum(layer >= count - lookup(keys, key, int) for layer in kept)
    return {key: as_key(value) for key, value in counts.items()}


def _shortened_lists(keys: Keys, pruned: Collection[int]) -> Keys:
    shortened = {}
    for key in _LISTS:
        if key in keys and (length := keys[key].length) is not None:
            if length not in (count_layers(keys)[0], lookup(keys, LAYERS, int)):
                raise FormatError(f"the key {key!r} must have a value for each layer, found {length:,}")
            items = [item for layer, item in enumerate(keys[key].decode()) if layer not in pruned]
            shortened[key] = typed(keys[key].kind, items)
    return shortened


def _made_explicit(name: str, keys: Keys) -> Keys:
    """Return explicit values for the keys whose defaults llama.cpp derives from the number of layers."""
    if name == "minicpm" and "residual_scale" not in keys:
        return {"residual_scale": as_key(1.4 / math.sqrt(_layer_count(keys)))}
    if name not in ("deepseek2", "mistral4"):
        return {}
    explicit = {_Q_RANK: as_key(_query_rank(keys, 0))}
    if not lookup(keys, GATING, int, 0):
        explicit[GATING] = as_key(gating_of(name, keys))
    return explicit


def _pattern_of(name: str, keys: Keys) -> Pattern | None:
    """Return the model's pattern of layers, if any. Most architectures have one only if a window is set."""
    pattern = PATTERNS.get(name)
    if pattern is None or pattern.list_key == RECURRENT:
        return pattern
    return pattern if name == "gemma2" or lookup(keys, WINDOW, int, name == "llama4") else None


def _cached_kinds(name: str, keys: Keys) -> set[str]:
    """Return the kinds of layer for which llama.cpp sets up a cache. It aborts if a cache has no layer."""
    layers, pattern = _layer_count(keys), _pattern_of(name, keys)
    if pattern and pattern.list_key == RECURRENT:
        return {"recurrent" if flag else "attention" for flag in pattern.flags(keys)[:layers]}
    if pattern:
        return {"sliding" for flag in pattern.flags(keys) if flag}

    def listed(key: str, absent: int) -> list[int]:
        return keys[key].decode()[:layers] if key in keys and keys[key].length else [absent] * layers

    kinds = {"sliding" for flag in listed(WINDOW_PATTERN, 0) if flag}
    if name != "deci":  # Its layers without attention have no state.
        inner = listed(INNER, 0) if name.startswith("nemotron_h") else [0] * layers
        for heads, size in zip(listed(KV_HEADS, 1), inner, strict=True):
            if not size:  # Otherwise it is only a feed-forward network.
                kinds.add("attention" if heads else "recurrent")
    return kinds


def _pattern_keys(pattern: Pattern, old: Keys, new: Keys, kept: Sequence[int]) -> Keys:
    """Return keys for the kept layers' kinds: a period if one fits, as more builds read that, or a list."""
    flags = pattern.flags(old)
    wanted = [flags[layer] for layer in kept]
    periods = ({pattern.period_key: as_key(period)} for period in range(len(kept) + 2))
    fitting = (keys for keys in itertools.chain([{}], periods) if pattern.flags(new | keys) == wanted)
    return next(fitting, {pattern.list_key: as_key(wanted)})


def _check_traits(name: str, old: Keys, new: Keys, kept: Sequence[int]) -> None:
    if HEADS in old and old[HEADS].length and old[HEADS].decode()[0] != new[HEADS].decode()[0]:
        raise UnsupportedError("cannot prune its first layer: llama.cpp takes the size of all heads from it")
    if name not in _TRAITS:
        return
    what, trait = _TRAITS[name]
    for number, layer in enumerate(kept):
        if trait(old, layer) != trait(new, number):
            raise UnsupportedError(
                f"cannot prune these layers: layer {layer} would become layer {number} of {len(kept)}. "
                f"llama.cpp tells a {name} layer's {what} from those numbers, and reads no key for it"
            )


def _check_gemma4(old: Keys, new: Keys, kept: Sequence[int]) -> None:
    """Raise unless the last two layers with their own KV, one sliding and one full, remain for sharing."""
    sliding = per_layer(new, WINDOW_PATTERN, bool, len(kept))
    owners, remaining = (lookup(keys, LAYERS, int) - lookup(keys, _SHARED, int, 0) for keys in (old, new))
    if remaining < 2 or all(sliding):
        raise UnsupportedError(
            "llama.cpp needs two layers with keys of their own, and one with full attention"
        )
    for slides in set(sliding[remaining:]):
        back = 2 if slides else 1
        if kept[remaining - back] != owners - back:
            raise UnsupportedError(
                f"cannot prune layer {owners - 2} or {owners - 1}: later layers share their keys and values"
            )


def cut_per_layer_inputs(
    tensors: Mapping[str, Tensor], count: int, pruned: Collection[int], decode: Decode
) -> dict[str, Tensor]:
    """Return the tensors that hold a part for each of `count` layers, without the pruned layers' parts."""
    runs = [
        (is_pruned, len(list(run))) for is_pruned, run in itertools.groupby(range(count), pruned.__contains__)
    ]
    cut = {}
    for name, axis in _PER_LAYER_INPUTS.items():
        if (tensor := tensors.get(name)) is None:
            continue
        if len(tensor.shape) != 2 or not tensor.elements or tensor.shape[axis] % count:
            raise FormatError(f"tensor {name!r}: {list(tensor.shape)} has no part for each of {count} layers")
        lengths = [layers * tensor.shape[axis] // count for _, layers in runs]
        stays = [index for index, (is_pruned, _) in enumerate(runs) if not is_pruned]
        parts = [Split(index, lengths, axis=axis).apply([tensor], decode)[0] for index in stays]
        (cut[name],) = Join([lengths[index] for index in stays], axis=axis).apply(parts, decode)
    return cut
