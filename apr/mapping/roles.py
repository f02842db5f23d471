"""Gives each tensor its role and layer, and the source its hyperparameters."""

import math
import re
from dataclasses import replace
from typing import Any

from apr.architectures.gguf_roles import role_of_name
from apr.architectures.guessed_roles import (
    guess_hyperparameters,
    guess_normed,
    looks_like_decoder,
    with_guessed_role,
)
from apr.architectures.keys import EXPERTS, HEADS, KV_HEADS, LAYERS
from apr.architectures.normed_inputs import normed_by_name
from apr.metadata.gguf_values import Keys, lookup
from apr.tensors.roles import Hyperparameters, Role
from apr.tensors.source import Naming, Source, Tensor

_LAYER = re.compile(r"blk\.(\d{1,9})\.")


def assign_roles(source: Source) -> Source:
    """Return the source with each tensor's role and layer, and with the model's hyperparameters.

    A role comes from the family's rule, which the tensor's counterpart records. Where no rule applies, as in
    a GGUF file or a checkpoint with no config, it follows from the tensor's name.
    """
    keys = {} if source.naming is Naming.HUGGING_FACE else source.gguf_keys
    if architecture := lookup(keys, "general.architecture", str, None):
        tensors = {}
        for name, tensor in source.tensors.items():
            role = tensor.counterpart.role if tensor.counterpart else role_of_name(name, architecture)
            tensors[name] = _with_role(tensor, name, role)
        normed = normed_by_name({name: name for name in tensors}, architecture)
        return _with_model(source, tensors, _from_keys(keys, architecture, source), normed)

    from apr.mapping.counterparts import find_counterparts

    architecture, counterparts = find_counterparts(source)
    tensors = {
        name: tensor._replace(counterpart=counterparts[name]) if name in counterparts else tensor
        for name, tensor in source.tensors.items()
    }
    if architecture is None and not looks_like_decoder(tensors):
        return replace(source, tensors=tensors)
    for name, tensor in tensors.items():
        if architecture and tensor.counterpart:
            tensors[name] = _with_role(tensor, tensor.counterpart.name, tensor.counterpart.role)
        else:
            tensors[name] = with_guessed_role(tensor, name)
    model = guess_hyperparameters(tensors)
    if architecture is None:
        return _with_model(source, tensors, model, guess_normed(tensors))
    normed = normed_by_name({name: each.name for name, each in counterparts.items()}, architecture)
    return _with_model(source, tensors, model._replace(architecture=architecture), normed)


def _with_role(tensor: Tensor, gguf_name: str, role: Role) -> Tensor:
    """Return the tensor with its role, and with the layer that its name in GGUF states."""
    if math.prod(tensor.shape[:-1]) == 1:  # To ggml, a tensor of the shape [1, N] is a vector.
        role = Role.ELEMENTWISE
    layer = _LAYER.match(gguf_name)
    is_expert = "_exps." in gguf_name or "_chexps." in gguf_name
    return tensor._replace(role=role, layer=int(layer[1]) if layer else None, is_expert=is_expert)


def _with_model(
    source: Source, tensors: dict[str, Tensor], model: Hyperparameters, normed: set[str]
) -> Source:
    # A tensor may also serve, under an alias, as a matrix with an unbounded input.
    unbounded = {tensor.alias for name, tensor in tensors.items() if name not in normed}
    model = model._replace(normed_inputs=frozenset(normed - unbounded))
    return replace(source, tensors=tensors, hyperparameters=model)


def _from_keys(keys: Keys, architecture: str, source: Source) -> Hyperparameters:
    def count(name: str, default: int) -> int:
        """Return a count. If it is listed by layer, llama.cpp's recipes go by the first."""
        key = keys.get(f"{architecture}.{name}")
        value: Any = key.decode() if key else default
        value = value[0] if isinstance(value, list) and value else value
        return value if type(value) is int else default

    heads = count(HEADS, 0)
    key_heads = count(KV_HEADS, heads)
    layers = len({name.split(".")[1] for name in source.tensors if name.startswith("blk.")})
    return Hyperparameters(
        architecture, count(LAYERS, layers), key_heads and heads // key_heads, count(EXPERTS, 0)
    )
