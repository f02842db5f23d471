"""Running a model a token at a time, on many sequences at once, to sample from it.

Every step needs every layer, so the matrices are kept small: as Q8_0 blocks, or as bfloat16 on a GPU. Those
that do not fit in memory wait in the spill, and are read again at each step.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional

from apr import _kernels
from apr.dtypes import DTYPES
from apr.errors import UnsupportedError, located
from apr.runner.blocks import encode
from apr.runner.layer import Layer, check_finite, view_of
from apr.runner.matrices import Matrix, SpilledMatrix
from apr.runner.model import ModelRunner
from apr.runner.pretrained import translating_errors
from apr.runner.products import Intercept, kernel_threads
from apr.runner.skeleton import set_tensor

_Q8_0 = DTYPES["Q8_0"]
_PROBE_TOKENS = 4
# The name of the argument differs between models, and between versions of transformers.
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")

_Product = Callable[[torch.Tensor], torch.Tensor]
Step = Callable[[torch.Tensor], torch.Tensor]
"""A step takes the next token of each sequence, and returns the logits after it."""


def packed_size(runner: ModelRunner) -> int:
    """Return about the bytes of all matrices as blocks."""
    output = runner.model.get_output_embeddings().weight.numel()
    return _Q8_0.nbytes([output + sum(matrix.view.numel() for layer in runner.outlines for matrix in layer)])


def cache_size(runner: ModelRunner, length: int) -> int:
    """Return about the bytes of one sequence's keys and values. Any other kind of state is guessed."""
    width: int = runner.model.get_output_embeddings().weight.shape[1]
    cached = (
        sum(matrix.outputs for matrix in layer if matrix.name.endswith(("k_proj.weight", "v_proj.weight")))
        for layer in runner.outlines
    )
    return 4 * length * sum(count or 2 * width for count in cached)


def cache_keyword(runner: ModelRunner) -> str:
    """Return the argument by which the model takes transformers' cache, or raise if it takes none."""
    parameters = inspect.signature(runner.model.forward).parameters
    if keyword := next((name for name in _CACHE_KEYWORDS if name in parameters), None):
        return keyword
    raise UnsupportedError(f"{runner.name}: apr cannot have a model of its type write a text; give it one")


class TokenGenerator(ExitStack):
    """A runner's model with all its layers ready, from the first `start` until it is closed.

    It holds up to `room` bytes of matrices in memory, or on a GPU as many as the spill has room for.
    """

    def __init__(self, runner: ModelRunner, room: int) -> None:
        super().__init__()
        self._runner, self._room = runner, room
        self._products: dict[tuple[object, ...], _Product] = {}  # by the view of each matrix's stand-in
        self._is_loaded = False

    def start(self, length: int) -> Step:
        """Start a batch of sequences that will have at most `length` tokens. The runner must be loaded."""
        runner = self._runner
        if not self._is_loaded:
            self._load()
        cache = transformers.DynamicCache(config=runner.model.config)
        cache.layers = [
            _ReservedLayer(length) if type(each) is transformers.DynamicLayer else each
            for each in cache.layers
        ]
        options = {cache_keyword(runner): cache, "use_cache": True, "return_dict": True}

        def step(tokens: torch.Tensor) -> torch.Tensor:
            with located(runner.name), translating_errors("its model to write a text"), torch.no_grad():
                with Intercept(self._multiply, runner.look_up):
                    output = runner.model(input_ids=tokens[:, None].to(runner.device), **options)
                check_finite(output.logits, "a logit")
            return output.logits[:, 0]

        return step

    def _load(self) -> None:
        runner, self._is_loaded = self._runner, True
        self.callback(self._products.clear)
        output = runner.model.get_output_embeddings().weight
        if pieces := [self._packed(rows) for _, rows in runner.streamed_rows(output)]:
            self._products[view_of(output)] = self._product(torch.cat(pieces))
        del pieces
        used: list[Matrix] = []  # A few tokens show which of the parameters with two axes are multiplied.
        probe = runner.start(np.arange(_PROBE_TOKENS)[None] % runner.vocabulary_size)
        for index in range(runner.depth):
            layer = self.enter_context(runner.layer(index))
            probe = layer.run(probe, lambda matrix, _: used.append(matrix))
            self._pack_layer(layer, set(used))

    def _pack_layer(self, layer: Layer, used: set[Matrix]) -> None:
        """Replace the matrices that the layer multiplies by stand-ins. Routers stay exact, and are small."""
        model = self._runner.model
        for matrix in layer.matrices:
            if isinstance(matrix, SpilledMatrix):
                weight, view = matrix.read().T if matrix.transposed else matrix.read(), matrix.view
            elif matrix in used and matrix.expert is None and not matrix.is_small:
                stand_in = self._runner.stand_in(model.get_parameter(matrix.name).shape)
                set_tensor(model, matrix.name, stand_in)
                weight, view = matrix.weight, stand_in.T if matrix.transposed else stand_in
            else:
                continue
            self._products[view_of(view)] = self._product(self._packed(weight))
        layer.release()

    def _packed(self, weight: torch.Tensor) -> torch.Tensor:
        if not weight.is_cpu:
            return weight.bfloat16()
        return encode(weight, _Q8_0, torch.get_num_threads()) if _Q8_0.fits(weight.shape) else weight

    def _product(self, packed: torch.Tensor) -> _Product:
        if packed.is_cpu and packed.nbytes <= self._room:
            self._room -= packed.nbytes
            return partial(_multiply_packed, packed)
        spilled = self._runner.spill.store(packed)
        return lambda x: _multiply_packed(spilled.load(), x)

    def _multiply(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if (product := self._products.get(view_of(weight))) is None:
            return self._runner.multiply(x, weight, bias)
        return product(x) if bias is None else product(x).add_(bias)


def _multiply_packed(packed: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if packed.dtype is not torch.uint8:
        return functional.linear(x.to(packed.dtype), packed).float()
    result = torch.empty(*x.shape[:-1], len(packed))
    arrays = x.contiguous().numpy(), packed.numpy()
    _kernels.linear(*arrays, _Q8_0.name, result.numpy(), len(packed), x.shape[-1], *kernel_threads(), True)
    return result


class _ReservedLayer(transformers.DynamicLayer):
    """A layer's keys and values, in memory that is reserved once. transformers copies them at every step."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length, self._reserved = length, list[torch.Tensor]()

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, ...]:
        first = self.get_seq_length()
        if not self._reserved:
            self.lazy_initialization(keys, values)
            self._reserved = [x.new_empty(*x.shape[:2], self._length, x.shape[3]) for x in (keys, values)]
        stop = first + keys.shape[2]
        for reserved, new in zip(self._reserved, (keys, values), strict=True):
            reserved[:, :, first:stop] = new
        self.keys, self.values = (reserved[:, :, :stop] for reserved in self._reserved)
        return self.keys, self.values
