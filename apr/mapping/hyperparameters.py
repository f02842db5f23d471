"""A model's architecture and sizes, between config.json and GGUF's keys."""

from collections.abc import Mapping
from typing import Any

from apr.architectures.rules import (
    ARCHITECTURES,
    CONTEXT,
    EPSILON,
    HEAD,
    HEADS,
    KV_HEADS,
    RMS_EPSILON,
    VOCABULARY,
    WIDTH,
    Architecture,
)
from apr.errors import FormatError, UnsupportedError
from apr.formats.gguf.values import Keys, Kind, lookup, typed
from apr.formats.huggingface.config import CONFIG, Settings

_FRACTIONS = (EPSILON, RMS_EPSILON)
_VALUE_HEAD = "attention.value_length"
_MISTRAL_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}


def find_architecture(config: Mapping[str, Any]) -> tuple[Architecture, Settings]:
    """The architecture that a config describes, and the config with that architecture's defaults."""
    if scheme := config.get("quantization_config"):
        name = scheme.get("quant_method", "another tool") if isinstance(scheme, dict) else scheme
        raise UnsupportedError(f"it is quantized with {name!r:.60}; export from the unquantized model")
    listed = config.get("architectures")
    class_name = str(listed[0]) if listed and isinstance(listed, list) else ""
    for architecture in ARCHITECTURES.values():
        for model_type in architecture.classes:
            # Another class under a known model_type is a model with code of its own.
            classes = (f"{model_type}{head}" for head in ("forcausallm", "lmheadmodel", "model"))
            known = class_name.lower() in classes if class_name else "model_type" in config
            if known and config.get("model_type", model_type) == model_type:
                defaults = {**architecture.defaults, **(_MISTRAL_DEFAULTS if model_type == "mistral" else {})}
                return architecture, Settings(config, defaults)
    names = ", ".join(model_type for known in ARCHITECTURES.values() for model_type in known.classes)
    raise UnsupportedError(
        f"its architecture is {class_name!r:.80} of model_type {config.get('model_type')!r:.40}, and "
        f"GGUF export knows the language models of {names}. "
        "Use llama.cpp's converter, and then quantize its file with apr"
    )


def read_sizes(
    architecture: Architecture, config: Settings, shown: Mapping[str, int], notes: list[str]
) -> dict[str, Any]:
    """Each setting by its GGUF key. `shown` are the sizes that the tensors show."""
    for name, allowed in architecture.fixed.items():
        if config.get(name, allowed[0]) not in allowed:
            raise UnsupportedError(
                f"{CONFIG} sets {name!r} to {config.get(name)!r:.60}, but llama.cpp runs only {allowed[0]!r}"
            )
    sizes: dict[str, Any] = {}
    for key, name in architecture.settings.items():
        if key in _FRACTIONS:
            sizes[key] = config.number(name)
        elif key in (VOCABULARY, CONTEXT) and shown.get(key):
            sizes[key] = shown[key]  # Embeddings get resized while the config stays as it was.
        else:
            sizes[key] = config.count(name, shown.get(key, _implied(key, sizes)))
    _check_heads(architecture, sizes)
    window = config.get("sliding_window")
    slides = config.get("use_sliding_window", config.get("model_type") == "mistral")
    if slides and type(window) is int and window < sizes[CONTEXT]:
        notes.append(
            f"GGUF drops its sliding window, so llama.cpp attends differently past {window:,} tokens"
        )
    return sizes


def _implied(key: str, sizes: Mapping[str, Any]) -> Any:
    if key == KV_HEADS:
        return sizes[HEADS]
    return sizes[WIDTH] // sizes[HEADS] if key == HEAD else None


def _check_heads(architecture: Architecture, sizes: Mapping[str, Any]) -> None:
    heads, head_size = sizes[HEADS], sizes.get(HEAD, sizes[WIDTH] // sizes[HEADS])
    if heads % sizes.get(KV_HEADS, heads) or (architecture.rope and head_size % 2):
        raise FormatError(
            f"expected heads of an even size that share keys equally, found {heads} heads of {head_size} "
            f"and {sizes[KV_HEADS]} for keys"
        )
    if not architecture.any_head_size and heads * head_size != sizes[WIDTH]:
        raise UnsupportedError(
            f"llama.cpp needs the heads of a {architecture.name} model to add up to its width of "
            f"{sizes[WIDTH]}, found {heads} heads of {head_size}"
        )


def size_keys(architecture: Architecture, sizes: Mapping[str, Any]) -> Keys:
    """The keys, without the architecture's prefix."""
    values = dict(sizes)
    if HEAD in sizes:
        values[_VALUE_HEAD] = sizes[HEAD]
    if architecture.name == "llama":
        values["rope.dimension_count"] = sizes[HEAD]
    else:
        del values[VOCABULARY]
    return {key: typed(Kind.F32 if key in _FRACTIONS else Kind.U32, value) for key, value in values.items()}


def restore_sizes(architecture: Architecture, keys: Keys, shown: Mapping[str, int]) -> dict[str, Any]:
    """The inverse of `size_keys`."""
    sizes: dict[str, Any] = {}
    for key in architecture.settings:
        default = shown.get(key) or _implied(key, sizes) or ...
        sizes[key] = lookup(keys, key, float if key in _FRACTIONS else int, default)
        if not sizes[key] > 0:
            raise FormatError(f"the key {key!r} must be positive, found {sizes[key]}")
    _check_heads(architecture, sizes)
    return sizes
