"""The sampling defaults that llama.cpp takes from a file, to and from generation_config.json."""

import math
from contextlib import suppress
from typing import Any

from apr.formats.gguf.values import Keys, Kind, Value, lookup, typed
from apr.formats.huggingface.config import Files

GENERATION_CONFIG = "generation_config.json"

_PREFIX = "general.sampling."
_KINDS = {
    "sequence": Kind.STRING,
    **dict.fromkeys(("top_k", "penalty_last_n", "mirostat"), Kind.I32),
    **dict.fromkeys(("temp", "top_p", "min_p", "penalty_repeat"), Kind.F32),
    **dict.fromkeys(("xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta"), Kind.F32),
}
_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def sampling_keys(files: Files, notes: list[str]) -> Keys:
    config, keys = files.json(GENERATION_CONFIG, dict[str, Any]), {}
    for key, kind in _KINDS.items():
        name = key if key == "penalty_repeat" and key in config else _RENAMED.get(key, key)
        if config.get(name) is None:
            continue
        if value := _as_kind(kind, config[name]):
            keys[_PREFIX + key] = value
        else:
            notes.append(f"left out {name!r} of {GENERATION_CONFIG}, which cannot be {config[name]!r:.60}")
    if config.get("do_sample") is False and keys:
        notes.append(
            f"{GENERATION_CONFIG} turns sampling off, which GGUF cannot say; its settings will apply"
        )
    return keys


def _as_kind(kind: Kind, value: Any) -> Value | None:
    with suppress(ValueError, OverflowError):
        if kind is Kind.STRING:
            return typed(kind, value) if isinstance(value, str) and value else None
        if type(value) in (int, float) and math.isfinite(value):
            return typed(kind, int(value) if kind is Kind.I32 and value == int(value) else value)
    return None


def restored_sampling(keys: Keys) -> dict[str, Any]:
    """The settings of generation_config.json, if the keys have any."""
    config = {}
    for key, kind in _KINDS.items():
        stored = keys.get(_PREFIX + key)
        if stored and stored.length is None and (value := _as_kind(kind, stored.decode())):
            config[_RENAMED.get(key, key)] = value.decode()
    if config.keys() & {"temperature", "top_k", "top_p", "min_p"}:  # transformers ignores them without this.
        config["do_sample"] = config.get("temperature", 1) > 0
    if suppressed := lookup(keys, "tokenizer.ggml.suppress_tokens", list, None):
        config["suppress_tokens"] = suppressed
    return config
