"""The RoPE of Gemma 4 and LFM3. Sliding layers rotate every frequency, and full layers only the highest."""

import math
from typing import Any

from apr.architectures.base import refusal
from apr.architectures.keys import as_key
from apr.architectures.rope import BASE, DIVISORS, rope_settings, rotary_factor
from apr.architectures.windows import LOCAL_BASE
from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import Settings
from apr.metadata.gguf_values import Keys, lookup

_FULL, _SLIDING = "full_attention", "sliding_attention"
_BASES = {_FULL: BASE, _SLIDING: LOCAL_BASE}
_KINDS = {_FULL: ("proportional", "default"), _SLIDING: ("default",)}
_NEVER = 1e30  # A frequency divided by this does not rotate.


def export_layered_rope(config: Settings, head_size: int, usual_share: float) -> tuple[Keys, list[float]]:
    """Return RoPE's keys, and a divisor for each frequency of the full layers, whose heads have this size.

    In a config without RoPE's settings, `usual_share` of those frequencies rotate.
    """
    usual = {
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": usual_share, "rope_theta": 1e6},
        _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    }
    if config.get("rope_scaling"):
        raise refusal("rope_scaling", config.get("rope_scaling"), "cannot scale this model's RoPE")
    both = Settings(config.section("rope_parameters") or usual)
    ropes = {
        layer_type: rope_settings(Settings(config.values | {"rope_parameters": both.section(layer_type)}))
        for layer_type in _BASES
    }
    for layer_type, rope in ropes.items():
        if (kind := rope.get("rope_type")) not in _KINDS[layer_type]:
            raise refusal("rope_type", kind, f"runs only {' or '.join(_KINDS[layer_type])} in {layer_type}")
    keys = {_BASES[layer_type]: as_key(rope.number("rope_theta")) for layer_type, rope in ropes.items()}
    full = ropes[_FULL] if ropes[_FULL].get("rope_type") == "proportional" else Settings({})
    rotating = int(min(1, full.number("partial_rotary_factor", 1)) * head_size // 2)
    return keys, [full.number("factor", 1)] * rotating + [_NEVER] * (head_size // 2 - rotating)


def restore_layered_rope(keys: Keys, divisors: list[float]) -> dict[str, Any]:
    """Return the "rope_parameters" of config.json."""
    bases = {layer_type: lookup(keys, key, float, 1e4) for layer_type, key in _BASES.items()}
    if not all(0 < base < math.inf for base in bases.values()):
        raise FormatError(f"RoPE's bases must be positive and finite, found {list(bases.values())}")
    rotating = [divisor for divisor in divisors if not divisor > _NEVER / 2]
    scaled = lookup(keys, "rope.scaling.factor", float, 1.0) not in (0, 1)
    is_uniform = divisors[: len(rotating)] == rotating[:1] * len(rotating)
    if scaled or not rotating or not rotating[0] > 0 or not is_uniform:
        raise UnsupportedError(f"its RoPE and {DIVISORS} are not proportional, so no config can hold them")
    full = {"rope_type": "proportional", "partial_rotary_factor": rotary_factor(len(rotating), len(divisors))}
    return {
        _FULL: full | {"rope_theta": bases[_FULL]} | ({"factor": rotating[0]} if rotating[0] != 1 else {}),
        _SLIDING: {"rope_type": "default", "rope_theta": bases[_SLIDING]},
    }
