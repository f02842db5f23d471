"""The keys and values of a batch of sequences that grow a token at a time, and attention to them.

They are kept as bfloat16, so that twice as many sequences fit in a batch, and a step reads half as much.
"""

import inspect
from typing import Any

import torch
import transformers

from apr import _kernels
from apr.errors import UnsupportedError
from apr.runner.model import ModelRunner
from apr.runner.products import Intercept, Linear, kernel_threads

_KEPT = torch.bfloat16
_HEAD_STEP = 16  # The kernel needs heads of a multiple of this size.
# The name of the argument differs between models, and between versions of transformers.
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


def cache_keyword(runner: ModelRunner) -> str:
    """Return the argument by which the model takes transformers' cache, or raise if it takes none."""
    parameters = inspect.signature(runner.model.forward).parameters
    if keyword := next((name for name in _CACHE_KEYWORDS if name in parameters), None):
        return keyword
    raise UnsupportedError(f"{runner.name}: apr cannot have a model of its type write a text; give it one")


def cache_size(runner: ModelRunner, length: int) -> int:
    """Return about the bytes of one sequence's keys and values. Any other kind of state is guessed."""
    size = 0
    for layer, matrices in zip(_new_cache(runner, length).layers, runner.outlines, strict=False):
        cached = sum(
            each.outputs for each in matrices if each.name.endswith(("k_proj.weight", "v_proj.weight"))
        )
        dtype = _KEPT if isinstance(layer, _ReservedLayer) else torch.float32
        size += length * (cached or 2 * runner.width) * dtype.itemsize
    return size


def _new_cache(runner: ModelRunner, length: int) -> transformers.DynamicCache:
    """Layers with a sliding window or a recurrent state stay as transformers makes them."""
    cache = transformers.DynamicCache(config=runner.model.config)
    cache.layers = [
        _ReservedLayer(length) if type(each) is transformers.DynamicLayer else each for each in cache.layers
    ]
    return cache


class _ReservedLayer(transformers.DynamicLayer):
    """A layer's keys and values, in memory that is reserved once. transformers copies them at every step.

    A model's own code needs them in float32. So it gets a copy, unless its first step showed that it only
    passes them on to an attention that the kernel can compute.
    """

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length, self._reserved = length, list[torch.Tensor]()
        self._reaches_kernel = False

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        first = self.get_seq_length()
        if not first:
            self.lazy_initialization(keys, values)
            self._reserved = [
                x.new_empty(*x.shape[:2], self._length, x.shape[3], dtype=_KEPT) for x in (keys, values)
            ]
        stop = first + keys.shape[2]
        for reserved, new in zip(self._reserved, (keys, values), strict=True):
            reserved[:, :, first:stop] = new
        if first:
            keys, values = (reserved[:, :, :stop] for reserved in self._reserved)
        self.keys, self.values = keys, values
        return (keys, values) if self._reaches_kernel else (keys.float(), values.float())

    def attend(self, queries: torch.Tensor, scale: float | None) -> torch.Tensor:
        """Attend from each sequence's last token. Queries and result are [batch, heads, 1, size]."""
        self._reaches_kernel = True
        result, (length, size) = torch.empty(queries.shape), self.keys.shape[2:]
        q, (k, v) = (
            queries[:, :, 0].contiguous().numpy(),
            (x.view(torch.uint16).numpy() for x in self._reserved),
        )
        scale = size**-0.5 if scale is None else scale
        _kernels.attend_last(q, k, v, result.numpy(), length, scale, *kernel_threads())
        return result


class CachedSteps(Intercept):
    """The context for each step of one batch, whose sequences will have at most `length` tokens."""

    def __init__(self, runner: ModelRunner, multiply: Linear, length: int) -> None:
        super().__init__(multiply, runner.look_up)
        self.cache = _new_cache(runner, length)
        self._layers = [each for each in self.cache.layers if isinstance(each, _ReservedLayer)]

    def attend(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if _suits_kernel(args, kwargs):
            queries, keys, values = args
            for layer in self._layers:
                if layer.keys is keys and layer.values is values:
                    return layer.attend(queries, kwargs.get("scale"))
        widened = (each.float() if getattr(each, "dtype", None) is _KEPT else each for each in args)
        return super().attend(*widened, **kwargs)


def _suits_kernel(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether, in this call of torch's attention, one new token attends to all keys and values."""
    if len(args) != 3 or kwargs.get("is_causal") or kwargs.get("attn_mask") is not None:
        return False
    queries, keys, values = args
    length, size = queries.shape[-2:]
    return bool(queries.is_cpu and length == 1 and size % _HEAD_STEP == 0 and keys.shape == values.shape)
