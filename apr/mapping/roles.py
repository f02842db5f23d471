"""Giving each tensor its role and layer, and the source its hyperparameters."""

from dataclasses import replace
from typing import Any

from apr.constants import GGUF_KEYS_FILE
from apr.formats.gguf.header import read_keys
from apr.formats.gguf.values import Keys, lookup
from apr.mapping.gguf_roles import with_role
from apr.mapping.guessed_roles import guess_hyperparameters, looks_like_decoder, with_guessed_role
from apr.mapping.to_gguf import has_gguf_names
from apr.tensors.roles import Hyperparameters
from apr.tensors.source import Source


def assign_roles(source: Source) -> Source:
    """From GGUF's names if the tensors have them, else from the config's architecture, else by a guess."""
    keys = read_keys(source.files[GGUF_KEYS_FILE]) if has_gguf_names(source) else {}
    if architecture := lookup(keys, "general.architecture", str, None):
        tensors = {name: with_role(tensor, name, architecture) for name, tensor in source.tensors.items()}
        return replace(source, tensors=tensors, hyperparameters=_from_keys(keys, architecture, source))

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
            tensors[name] = with_role(tensor, tensor.counterpart.name, architecture)
        else:
            tensors[name] = with_guessed_role(tensor, name)
    model = guess_hyperparameters(tensors)
    return replace(
        source,
        tensors=tensors,
        hyperparameters=model._replace(architecture=architecture or model.architecture),
    )


def _from_keys(keys: Keys, architecture: str, source: Source) -> Hyperparameters:
    def count(name: str, default: int) -> int:
        """Some counts are given for each layer. llama.cpp's recipes then go by the first."""
        key = keys.get(f"{architecture}.{name}")
        value: Any = key.decode() if key else default
        value = value[0] if isinstance(value, list) and value else value
        return value if type(value) is int else default

    heads = count("attention.head_count", 0)
    key_heads = count("attention.head_count_kv", heads)
    layers = len({name.split(".")[1] for name in source.tensors if name.startswith("blk.")})
    return Hyperparameters(
        architecture, count("block_count", layers), key_heads and heads // key_heads, count("expert_count", 0)
    )
