"""The GGUF keys that several families use, without the architecture's prefix, and their values."""

from typing import Any, NamedTuple

from apr.errors import FormatError
from apr.metadata.gguf_values import Keys, Kind, Value, lookup, typed

LAYERS = "block_count"
CONTEXT = "context_length"
WIDTH = "embedding_length"
INNER = "feed_forward_length"
HEADS = "attention.head_count"
KV_HEADS = "attention.head_count_kv"
HEAD = "attention.key_length"
VALUE_HEAD = "attention.value_length"
ROTATED = "rope.dimension_count"
WINDOW = "attention.sliding_window"
VOCABULARY = "vocab_size"
RMS_EPSILON = "attention.layer_norm_rms_epsilon"
EPSILON = "attention.layer_norm_epsilon"

EXPERTS = "expert_count"
EXPERTS_USED = "expert_used_count"
EXPERT_INNER = "expert_feed_forward_length"
SHARED_INNER = "expert_shared_feed_forward_length"
DENSE_LAYERS = "leading_dense_block_count"  # They come before the layers with experts.
GATING = "expert_gating_func"
SOFTMAX, SIGMOID, SQRT_SOFTPLUS = 1, 2, 4  # the values of GATING
MTP_LAYERS = "nextn_predict_layers"  # for multi-token prediction; LAYERS includes them

INDEXER_HEADS = "attention.indexer.head_count"
INDEXER_HEAD = "attention.indexer.key_length"
INDEXER_TOKENS = "attention.indexer.top_k"  # how many a query attends to

SSM_KERNEL = "ssm.conv_kernel"
SSM_STATE = "ssm.state_size"
SSM_GROUPS = "ssm.group_count"
SSM_HEADS = "ssm.time_step_rank"
SSM_INNER = "ssm.inner_size"

_KINDS = {bool: Kind.BOOL, int: Kind.U32, float: Kind.F32, str: Kind.STRING}


class Setting(NamedTuple):
    """A key's name and type in config.json. A number must be positive, or else absent or 0 if `optional`."""

    name: str
    kind: type = int  # or float, or bool
    optional: bool = False


def as_key(value: Any) -> Value:
    """Return a plain value, or a list of them, in the GGUF type that llama.cpp's converter gives it."""
    if isinstance(value, Value):
        return value
    if isinstance(value, list):
        return typed(Kind.I32 if type(value[0]) is int else _KINDS[type(value[0])], value)
    return typed(_KINDS[type(value)], value)


def periodic(layers: int, period: int) -> list[bool]:
    """Return False for the last of every `period` layers, and True for the others. With 0, all are True."""
    return [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]


def period_of(layers: list[bool]) -> int | None:
    """Return the n for which every n-th layer is False and the others are True, if there is one."""
    period = [*layers, False].index(False) + 1
    return period if layers == periodic(len(layers), period) else None


def per_layer(keys: Keys, name: str, kind: type, layers: int) -> list[Any]:
    """Return each layer's value of a key, which holds either a list or one value for all."""
    if name not in keys or keys[name].length is None:
        return [lookup(keys, name, kind)] * layers
    values: list[Any] = keys[name].decode() if keys[name].length == layers else []
    if not values or type(values[0]) is not kind:
        raise FormatError(f"the key {name!r} must hold one {kind.__name__} for each of {layers} layers")
    return values
