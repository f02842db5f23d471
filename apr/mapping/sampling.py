"""Converts between generation_config.json and the sampling defaults that llama.cpp reads from GGUF's keys."""

import math
from contextlib import suppress
from typing import Any

from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import CONFIG, GENERATION_CONFIG, Files
from apr.metadata.gguf_values import Keys, Kind, Value, lookup, typed

_PREFIX = "general.sampling."
_KINDS = {
    "sequence": Kind.STRING,
    **dict.fromkeys(("top_k", "penalty_last_n", "mirostat"), Kind.I32),
    **dict.fromkeys(("temp", "top_p", "min_p", "penalty_repeat"), Kind.F32),
    **dict.fromkeys(("xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta"), Kind.F32),
}
_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_PENALTIES = ("repetition_penalty", "penalty_repeat", "penalty_last_n")  # These apply to greedy decoding too.
_TRANSFORMERS_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # llama.cpp's defaults differ.

# These settings change which tokens are chosen, but have no key. Each has the value that turns it off.
REFUSED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **{name: [] for name in ("bad_words_ids", "begin_suppress_tokens", "force_words_ids", "sequence_bias")},
    **dict.fromkeys(("constraints", "dola_layers", "exponential_decay_length_penalty")),
    **dict.fromkeys(("forced_bos_token_id", "watermarking_config")),
    "token_healing": False,
}
REFUSED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def sampling_keys(files: Files, notes: list[str]) -> Keys:
    """Return the sampling keys. Like transformers, fall back on config.json, where older models have them."""
    path = GENERATION_CONFIG if GENERATION_CONFIG in files.paths else CONFIG
    config = {name: value for name, value in files.json(path, dict[str, Any]).items() if value is not None}
    if path == CONFIG and "do_sample" not in config:  # Then a top_k, say, may count experts.
        config = {name: value for name, value in config.items() if name in (*_PENALTIES, *REFUSED)}
    if config.get("do_sample") not in (True, False, None):
        raise FormatError(f"{path}: 'do_sample' must be true or false, found {config['do_sample']!r:.60}")
    _refuse_settings_without_keys(config, path)
    if config.get("do_sample"):
        config = _TRANSFORMERS_DEFAULTS | config
    elif "do_sample" in config:
        config = {name: config[name] for name in _PENALTIES if name in config} | {"temperature": 0.0}
        notes.append(f"{path} turns sampling off, so the file's temperature is 0")
    keys = {}
    for key, kind in _KINDS.items():
        name = key if key == "penalty_repeat" and key in config else _RENAMED.get(key, key)
        if name not in config:
            continue
        if value := _as_kind(kind, config[name]):
            keys[_PREFIX + key] = value
        elif config.get("do_sample") or name in _PENALTIES:
            raise FormatError(f"{path}: {name!r} cannot be {config[name]!r:.60}")
        else:  # transformers ignores it too.
            notes.append(f"left out {name!r} of {path}, which cannot be {config[name]!r:.60}")
    return keys


def _refuse_settings_without_keys(config: dict[str, Any], path: str) -> None:
    for name, off in (REFUSED | REFUSED_IN_SAMPLING if config.get("do_sample") else REFUSED).items():
        if config.get(name, off) != off:
            raise UnsupportedError(
                f"{path} sets {name!r} to {config[name]!r:.60}, which no GGUF key holds, so llama.cpp "
                "would choose other tokens. To accept that, remove the setting"
            )


def _as_kind(kind: Kind, value: Any) -> Value | None:
    with suppress(ValueError, OverflowError):
        if kind is Kind.STRING:
            return typed(kind, value) if isinstance(value, str) and value else None
        if type(value) in (int, float) and math.isfinite(value):
            return typed(kind, int(value) if kind is Kind.I32 and value == int(value) else value)
    return None


def restored_sampling(keys: Keys) -> dict[str, Any]:
    """Return the settings for generation_config.json, or an empty dict if the keys have none."""
    config = {}
    for key, kind in _KINDS.items():
        stored = keys.get(_PREFIX + key)
        if stored and stored.length is None and (value := _as_kind(kind, stored.decode())):
            config[_RENAMED.get(key, key)] = value.decode()
    if config.get("temperature", 1) <= 0:
        config = {name: config[name] for name in _PENALTIES if name in config} | {"do_sample": False}
    elif config.keys() & {*_TRANSFORMERS_DEFAULTS, "min_p"}:  # transformers needs do_sample for these.
        config["do_sample"] = True
    if config.get("top_k", 0) < 0:  # llama.cpp takes that for no limit, and transformers takes only 0.
        config["top_k"] = 0
    if suppressed := lookup(keys, "tokenizer.ggml.suppress_tokens", list, None):
        config["suppress_tokens"] = suppressed
    return config
