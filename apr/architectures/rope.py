"""Rotary position embeddings and their scaling, between config.json and GGUF's keys."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from apr.errors import FormatError, UnsupportedError
from apr.formats.gguf.values import Keys, Kind, lookup, typed
from apr.formats.huggingface.config import CONFIG, Settings

DIVISORS = "rope_freqs.weight"
ORIGINAL_CONTEXT, ATTENTION_FACTOR = "rope.scaling.original_context_length", "rope.scaling.attn_factor"

_DEFAULT_BASE = 10000.0
_BASE, _SCALING = "rope.freq_base", "rope.scaling."
# Each setting of YaRN, with its key, and the value that llama.cpp takes whatever the key says.
_YARN = {
    "beta_fast": ("yarn_beta_fast", 32.0),
    "beta_slow": ("yarn_beta_slow", 1.0),
    "extrapolation_factor": ("yarn_ext_factor", 1.0),
    "truncate": ("yarn_truncate", True),
}
_OF_A_SCALING = (*_YARN, "attention_factor", "mscale", "mscale_all_dim", "original_max_position_embeddings")


class Rope(NamedTuple):
    """Keys without the architecture's prefix, and the values of the DIVISORS tensor, if one is needed."""

    keys: Keys
    divisors: list[float]


class _Llama3(NamedTuple):
    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: float = 8192

    def divisors(self, frequencies: Sequence[float]) -> list[float]:
        factor, low, high, context = self
        shares = (min(1, max(0, (context * cycles - low) / (high - low))) for cycles in frequencies)
        return [1 / ((1 - share) / factor + share) for share in shares]


def _frequencies(base: float, head_size: int) -> list[float]:
    """Cycles a token, for each pair of a head's dimensions."""
    return [1 / (2 * math.pi * base ** (at / head_size)) for at in range(0, head_size, 2)]


def yarn_attention(factor: float, mscale: float = 1) -> float:
    """What YaRN multiplies queries and keys by."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def rope_settings(config: Settings) -> Settings:
    """RoPE's settings in either spelling, with the kind as "rope_type". The config's own show through."""
    # Model cards tell users to add rope_scaling by hand, and transformers then follows it.
    newer, older = config.section("rope_parameters"), config.section("rope_scaling")
    kind = (older or newer).get("rope_type") or (older or newer).get("type") or "default"
    if older:  # It replaces the whole scaling, so nothing of another one may remain.
        newer = {name: value for name, value in newer.items() if name not in _OF_A_SCALING}
    return Settings(newer | older | {"rope_type": kind}, config.values)


def with_usual_rope(config: Settings, usual: dict[str, Any]) -> Settings:
    """For the families that scale RoPE unless the config has RoPE settings of its own."""
    if config.section("rope_parameters") or config.section("rope_scaling"):
        return config
    return Settings(config.values | {"rope_parameters": usual})


def export_rope(
    config: Settings,
    kinds: Sequence[str],
    head_size: int,
    rotated: int,
    context: int,
    ignored: dict[str, str],
) -> Rope:
    """RoPE turns `rotated` dimensions of a head. `ignored` gets a message for each disregarded setting."""
    rope = rope_settings(config)
    kind = rope.get("rope_type")
    if kind not in kinds:
        raise UnsupportedError(
            f"its RoPE scaling is {kind!r:.60}, and GGUF holds only {', '.join(kinds)} for this architecture"
        )
    if int(head_size * rope.number("partial_rotary_factor", 1)) != rotated:
        raise UnsupportedError(f"{CONFIG} sets 'partial_rotary_factor', which cannot be exported to GGUF")
    base = rope.number("rope_theta", _DEFAULT_BASE)
    keys = {_BASE: typed(Kind.F32, base)}
    if kind == "llama3":
        scaling = _Llama3(*(rope.number(name, usual) for name, usual in _Llama3._field_defaults.items()))
        if scaling.high_freq_factor <= scaling.low_freq_factor:
            scaling = scaling._replace(high_freq_factor=math.nextafter(scaling.low_freq_factor, math.inf))
        return Rope(keys, scaling.divisors(_frequencies(base, rotated)))
    if kind != "default":
        keys[f"{_SCALING}type"] = typed(Kind.STRING, kind)
        keys[f"{_SCALING}factor"] = typed(Kind.F32, rope.number("factor"))
    if kind == "yarn":
        keys |= {_SCALING + key: value for key, value in _yarn_keys(rope, context, ignored).items()}
    return Rope(keys, [])


def _yarn_keys(rope: Settings, context: int, ignored: dict[str, str]) -> Keys:
    keys = {
        "original_context_length": typed(Kind.U32, rope.count("original_max_position_embeddings", context))
    }
    factor = rope.number("factor")
    if rope.get("attention_factor") is not None:
        attention = rope.number("attention_factor")
        keys["yarn_attn_factor"] = typed(Kind.F32, attention)
        # llama.cpp ignores that key, and multiplies YaRN's usual factor by this one.
        keys["attn_factor"] = typed(Kind.F32, attention / yarn_attention(factor))
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        upper, lower = (yarn_attention(factor, rope.number(name)) for name in ("mscale", "mscale_all_dim"))
        keys["attn_factor"] = typed(Kind.F32, upper / lower / yarn_attention(factor))
    for name, (key, usual) in _YARN.items():
        if rope.get(name) is not None:
            value = bool(rope.get(name)) if usual is True else rope.number(name)
            keys[key] = typed(Kind.BOOL if usual is True else Kind.F32, value)
            if value != usual:
                ignored[name] = (
                    f"YaRN's {name} is {value}, but llama.cpp uses {usual} unless it is told otherwise"
                )
    return keys


def rotary_factor(rotated: int, head_size: int) -> float:
    """The partial_rotary_factor from which transformers, which rounds down, gets `rotated` back."""
    factor = rotated / head_size
    return factor if int(head_size * factor) == rotated else math.nextafter(factor, 1)


def restore_rope(rope: Rope, head_size: int, context: int) -> dict[str, Any]:
    """The settings of config.json, spelled so that old and new versions of transformers read them."""
    keys = rope.keys
    if lookup(keys, "rope.dimension_count", int, head_size) != head_size:
        raise UnsupportedError("it rotates only a part of each head, which transformers cannot do here")
    base = lookup(keys, _BASE, float, _DEFAULT_BASE)
    factor = lookup(keys, f"{_SCALING}factor", float, lookup(keys, "rope.scale_linear", float, 0.0)) or 1.0
    kind = lookup(keys, f"{_SCALING}type", str, "linear")
    if not (0 < base < math.inf and 0 < factor < math.inf):
        raise FormatError(f"RoPE's base and factor must be positive and finite, found {base} and {factor}")
    scaled = kind != "none" and factor != 1
    scaling: dict[str, Any] | None = None
    if kind not in ("none", "linear", "yarn") or (scaled and rope.divisors):
        raise UnsupportedError(f"its RoPE scaling, {kind!r:.60}, cannot be restored")
    if rope.divisors:
        scaling = {
            "rope_type": "llama3",
            **_fit_llama3(rope.divisors, _frequencies(base, head_size))._asdict(),
        }
    elif scaled:
        scaling = {"rope_type": kind, "factor": factor}
    if scaling and kind == "yarn":
        scaling["original_max_position_embeddings"] = lookup(keys, ORIGINAL_CONTEXT, int, context)
        if ATTENTION_FACTOR in keys:
            scaling["attention_factor"] = lookup(keys, ATTENTION_FACTOR, float) * yarn_attention(factor)
        for name, (key, usual) in _YARN.items():
            if _SCALING + key in keys:
                scaling[name] = lookup(keys, _SCALING + key, type(usual))
    return {"rope_theta": base, "rope_scaling": scaling}


def _fit_llama3(divisors: list[float], frequencies: list[float]) -> _Llama3:
    """Settings that give these divisors. GGUF keeps only the divisors, on a ramp from 1 up to the factor."""
    factor = max(divisors)
    candidates = [_Llama3(factor)]
    if all(0 < divisor < math.inf for divisor in divisors) and factor > 1:
        shares = [(1 / divisor - 1 / factor) / (1 - 1 / factor) for divisor in divisors]
        points = list(zip(frequencies, shares, strict=True))
        ramp = [point for point in points if 1e-6 < point[1] < 1 - 1e-6]
        for (fast, upper), (slow, lower) in (
            *zip(ramp[:1], ramp[-1:], strict=True),
            *itertools.pairwise(points),
        ):
            if upper > lower and fast > slow:
                slope = (fast - slow) / (upper - lower)
                low = slow - lower * slope
                context = round(1 / low) if 1e-9 < low < 1 else _Llama3().original_max_position_embeddings
                candidates.append(_Llama3(factor, low * context, (low + slope) * context, context))
    for candidate in candidates if factor > 0 else ():
        pairs = zip(candidate.divisors(frequencies), divisors, strict=True)
        if all(math.isclose(*pair, rel_tol=1e-5) for pair in pairs):
            return candidate
    raise UnsupportedError(f"its {DIVISORS} does not follow Llama 3's RoPE scaling, so no config can hold it")
