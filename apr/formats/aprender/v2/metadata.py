"""The keys that aprender's readers know in v2 metadata. One of the wrong type makes them reject the file."""

from collections.abc import Callable, Mapping
from typing import Any

from apr.constants import ModelType
from apr.formats.aprender.json_metadata import checked_dict, from_object, to_object
from apr.metadata.core import Metadata
from apr.tensors.source import Tensor

Test = Callable[[Any], bool]


def _text(value: object) -> bool:
    return isinstance(value, str)


def _number(value: object) -> bool:
    return type(value) in (int, float)


def _unsigned(bits: int = 64) -> Test:
    return lambda value: type(value) is int and 0 <= value < 1 << bits


def _optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _object(**tests: Test) -> Test:
    return lambda value: isinstance(value, dict) and all(test(value.get(key)) for key, test in tests.items())


def _texts(value: object) -> bool:
    return isinstance(value, dict) and all(map(_optional(_text), value.values()))


def _all(keys: str, test: Test) -> dict[str, Test]:
    return dict.fromkeys(keys.split(), test)


# In the order in which aprender writes them.
_KNOWN = {
    **_all("model_type name description author license data_source data_license", _text),
    **_all("version source original_format created_at", _text),
    **_all("total_size param_count", _unsigned()),
    "quantization": _object(
        quant_type=_text,
        bits=_unsigned(8),
        block_size=_optional(_unsigned()),
        symmetric=lambda value: isinstance(value, bool),
    ),
    "sharding": _object(**_all("shard_count shard_index total_size", _unsigned()), pattern=_optional(_text)),
    **_all("chat_template chat_format", _text),
    "special_tokens": _texts,
    **_all("architecture hf_architecture hf_model_type", _text),
    **_all("hidden_size num_layers num_heads num_kv_heads vocab_size intermediate_size", _unsigned()),
    "max_position_embeddings": _unsigned(),
    "rope_theta": _number,
    "rope_type": _unsigned(32),
    "rms_norm_eps": _number,
    **_all("head_dim num_experts num_experts_per_tok moe_intermediate_size", _unsigned()),
}

# Written even when unset.
_UNSET = {"model_type": "", **dict.fromkeys(("license", "data_source", "data_license"))}
_UNSET_COUNTS = {"total_size": 0, "param_count": 0}

# The inference engine drops all metadata if it meets two aliases of one key.
_ALIASES = (
    ("hidden_size", "hidden_dim", "d_model", "n_embd"),
    ("num_layers", "num_hidden_layers", "n_layers", "n_layer"),
    ("num_heads", "num_attention_heads", "n_heads", "n_head"),
    ("num_kv_heads", "num_key_value_heads", "n_kv_heads"),
    ("vocab_size", "n_vocab"),
    ("intermediate_size", "ffn_dim", "intermediate_dim", "n_inner"),
    ("max_position_embeddings", "max_seq_len", "context_length", "n_ctx"),
    ("rms_norm_eps", "layer_norm_eps", "norm_eps"),
)

_TYPED = {"name": "model_name", "description": "description", "created_at": "created_at"}
_MODEL_TYPES = {kind.name.lower(): kind for kind in ModelType if kind is not ModelType.CUSTOM}


def read_metadata(found: Mapping[str, Any]) -> tuple[Metadata, set[str], int]:
    """The metadata, the exact tensors' names and the model type."""
    unset = _UNSET | _UNSET_COUNTS
    present = {
        key: value for key, value in found.items() if key not in _KNOWN or value not in (None, unset.get(key))
    }
    typed = {ours: present.pop(key) for key, ours in _TYPED.items() if _text(present.get(key))}
    name = present.get("model_type")
    return *from_object(present, typed), _MODEL_TYPES.get(str(name), ModelType.CUSTOM)


def write_metadata(metadata: Metadata, model_type: int, tensors: Mapping[str, Tensor]) -> bytes:
    """The JSON object. A key of `custom` that aprender would reject moves under the reserved key."""
    rest = checked_dict(metadata, "v2")
    custom = rest.pop("custom", {})
    unset = _UNSET | _UNSET_COUNTS
    own = {key: rest.pop(ours) for key, ours in _TYPED.items() if ours in rest}
    if model_type in _MODEL_TYPES.values():
        own["model_type"] = ModelType(model_type).name.lower()
    moved = [
        key
        for key, value in custom.items()
        if key in _KNOWN
        and (
            key in _TYPED or not _KNOWN[key](value) or value == unset.get(key) or value != own.get(key, value)
        )
    ]
    for aliases in _ALIASES:
        fitting = [key for key in aliases if key in custom and _KNOWN[aliases[0]](custom[key])]
        moved += [key for key in aliases if key in custom and key not in fitting[:1]]
    if moved:
        rest["custom"] = {key: custom.pop(key) for key in set(moved)}
    known = unset | {key: custom.pop(key) for key in _KNOWN if key in custom} | own
    return to_object({key: known[key] for key in _KNOWN if key in known}, custom, rest, tensors)
