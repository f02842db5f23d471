"""Generating with int8 activations: one token goes through all of a Llama-like model's layers in one call.

torch and Python take about as long over such a layer as its products do. Any other call, such as one with a
prompt, a batch, padding or hooks, runs the model's own forward pass.
"""

import dataclasses
import inspect
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from apr import _kernels
from apr.torch.modules import QuantizedLinear
from apr.torch.products import OpenMpPool
from apr.torch.weight import QuantizedWeight

# How the names of transformers' classes start, for the families whose layers csrc/decoder.c computes
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "SmolLM3")
_CAPTURING_HOOK = "output_capturing_hook"
_SPARE_POSITIONS = 256
_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", "use_cache", "cache_position", "return_dict"}


def fuse_decoders(model: nn.Module) -> None:
    for module in model.modules():
        kind = type(module)
        is_known = kind.__name__.removesuffix("Model") in _FAMILIES and kind.__module__.startswith(
            "transformers."
        )
        if is_known and "forward" not in vars(module):
            module.forward = _Forward(module)


class _Sequence:
    """A cache's keys and values, with room for more. The cache holds views of them."""

    def __init__(self, decoder: _kernels.Decoder, held: list[torch.Tensor]) -> None:
        self.decoder, self.views, self.length = decoder, held, held[0].shape[2]
        _, groups, _, size = held[0].shape
        self.capacity = self.length + max(_SPARE_POSITIONS, self.length // 4)
        self._buffer = torch.empty(
            len(held), 1, groups, self.capacity, size, dtype=torch.float32, device="cpu"
        )
        for part, old in zip(self._buffer, held, strict=True):
            part[:, :, : self.length] = old

    def continues(self, held: list[torch.Tensor]) -> bool:
        """Whether nothing else has changed the cache, and there is room."""
        is_same = len(held) == len(self.views) and all(map(operator.is_, held, self.views))
        return is_same and self.length < self.capacity

    def step(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, layers: list[Any]) -> None:
        arrays = hidden.numpy(), cos.numpy(), sin.numpy(), self._buffer.numpy()
        self.decoder.step(*arrays, self.length, self.capacity, torch.get_num_threads(), OpenMpPool.address)
        self.length += 1
        self.views = list(self._buffer[:, :, :, : self.length].unbind())
        for layer, keys, values in zip(layers, self.views[::2], self.views[1::2], strict=True):
            layer.keys, layer.values = keys, values


class _Forward:
    """Stands in for a base model's `forward`. It looks at the model's modules anew for each sequence."""

    def __init__(self, model: Any) -> None:
        from transformers.modeling_outputs import BaseModelOutputWithPast

        self._model, self._output = model, BaseModelOutputWithPast
        self._cache_name = dataclasses.fields(self._output)[1].name  # It depends on transformers' version.
        self._sequences: weakref.WeakKeyDictionary[Any, _Sequence | None] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self._model,)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self._model).forward.__get__(self._model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, given = self._model, {name: value for name, value in kwargs.items() if value is not None}
        cache = given.pop(self._cache_name, None)
        mask = given.get("attention_mask")
        suits = not args and self._is_one_token(given) and _has_no_padding(mask)
        sequence = self._sequence_of(cache) if suits else None
        if sequence is None or (mask is not None and mask.shape != (1, sequence.length + 1)):
            return type(model).forward(model, *args, **kwargs)
        hidden = model.embed_tokens(given["input_ids"]) * getattr(model, "embedding_multiplier", 1)
        positions = given["position_ids"] if "position_ids" in given else torch.tensor([[sequence.length]])
        cos, sin = model.rotary_emb(hidden, positions)
        sequence.step(hidden, cos, sin, cache.layers)
        return self._output(model.norm(hidden), cache)

    def _is_one_token(self, given: dict[str, Any]) -> bool:
        config = self._model.config
        return (
            "input_ids" in given
            and given["input_ids"].shape == (1, 1)
            and given.keys() <= _ARGUMENTS
            and given.get("return_dict", config.return_dict)
            and not (config.output_attentions or config.output_hidden_states)
            and not (torch.is_grad_enabled() or self._model.training)
        )

    def _sequence_of(self, cache: Any) -> _Sequence | None:
        from transformers.cache_utils import DynamicCache, DynamicLayer

        if (
            type(cache) is not DynamicCache
            or cache.offloading
            or len(cache.layers) != len(self._model.layers)
        ):
            return None
        if not all(type(layer) is DynamicLayer and layer.is_initialized for layer in cache.layers):
            return None
        held = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        if cache in self._sequences:
            known = self._sequences[cache]  # None if the model did not suit when this sequence began
            if known is None or known.continues(held):
                return known
        is_plain = all(each.shape == held[0].shape and each.dtype is torch.float32 for each in held)
        decoder = _decoder_of(self._model) if is_plain and held[0].ndim == 4 and len(held[0]) == 1 else None
        sequence = self._sequences[cache] = _Sequence(decoder, held) if decoder else None
        return sequence


def _has_no_padding(mask: Any) -> bool:
    return mask is None or (isinstance(mask, torch.Tensor) and bool(mask.all()))


def _decoder_of(model: Any) -> _kernels.Decoder | None:
    """None unless every layer is as transformers built it, with its matrices in blocks."""
    config, family = model.config, type(model).__name__.removesuffix("Model")
    modules = [module for layer in model.layers for module in layer.modules()]
    if config.hidden_act != "silu" or not _are_plain(modules, family) or model.dtype is not torch.float32:
        return None
    attention = model.layers[0].self_attn
    windows = (getattr(layer.self_attn, "sliding_window", None) for layer in model.layers)
    if any(windows) or (family == "Mistral" and config.sliding_window):
        return None
    sizes = (
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads,
        config.num_key_value_heads,
    )
    scales = attention.scaling, getattr(model.layers[0], "residual_multiplier", 1)
    try:
        return _kernels.Decoder([*map(_layer_of, model.layers)], *sizes, attention.head_dim, *scales)
    except ValueError:  # Its sizes fill no whole vectors.
        return None


def _are_plain(modules: Iterable[nn.Module], family: str) -> bool:
    names = {
        "SiLU",
        "SiLUActivation",
        *(family + part for part in ("DecoderLayer", "Attention", "MLP", "RMSNorm")),
    }

    def is_plain(module: nn.Module) -> bool:
        # Once a call has asked for hidden states, transformers leaves its own hooks in place, idle.
        hooks = {getattr(hook, "__name__", "") for hook in module._forward_hooks.values()} - {_CAPTURING_HOOK}
        if hooks or module._forward_pre_hooks or "forward" in vars(module):
            return False
        if type(module) is QuantizedLinear:
            return type(module.weight) is QuantizedWeight and module.weight.int8
        return type(module).__name__ in names

    has_hooks = torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks
    return not has_hooks and all(map(is_plain, modules))


def _layer_of(layer: Any) -> tuple[list[Any], list[Any], bool]:
    attention, mlp = layer.self_attn, layer.mlp
    matrices = [getattr(attention, f"{name}_proj") for name in "qkvo"] + [
        mlp.gate_proj,
        mlp.up_proj,
        mlp.down_proj,
    ]
    head_norms = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
    norms = layer.input_layernorm, *head_norms, layer.post_attention_layernorm
    return (
        [(each.weight.blocks.data, each.weight.blocks.dtype, _floats(each.bias)) for each in matrices],
        [norm and (_floats(norm.weight), norm.variance_epsilon) for norm in norms],
        bool(getattr(attention, "use_rope", True)),
    )


def _floats(parameter: torch.Tensor | None) -> Any:
    return None if parameter is None else parameter.detach().float().contiguous().numpy()
