"""Running a model a token at a time, on many sequences at once, to sample from it.

Every step needs every layer, so the matrices are kept small, as Q8_0 blocks. Those that do not fit on a GPU
wait in memory, and those that do not fit there either wait in the spill. They are fetched again at each step.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from apr import _kernels
from apr.dtypes import DTYPES
from apr.errors import located
from apr.runner.blocks import encode
from apr.runner.layer import Layer, check_finite, view_of
from apr.runner.matrices import Matrix, SpilledMatrix
from apr.runner.model import ModelRunner
from apr.runner.pretrained import translating_errors
from apr.runner.products import kernel_threads
from apr.runner.skeleton import set_tensor
from apr.runner.step_cache import CachedSteps, cache_keyword

_Q8_0 = DTYPES["Q8_0"]
_PROBE_TOKENS = 4
_DECODED_AT_ONCE = 1 << 26  # weights, on a GPU

_Product = Callable[[torch.Tensor], torch.Tensor]
Step = Callable[[torch.Tensor], torch.Tensor]
"""A step takes the next token of each sequence, and returns the logits after it."""


def packed_size(runner: ModelRunner) -> int:
    """Return about the bytes of all matrices as blocks."""
    output = runner.model.get_output_embeddings().weight.numel()
    return _Q8_0.nbytes([output + sum(matrix.view.numel() for layer in runner.outlines for matrix in layer)])


class TokenGenerator(ExitStack):
    """A runner's model with all its layers ready, from the first `start` until it is closed.

    It holds up to `gpu_room` bytes of matrices on the runner's GPU, and up to `room` bytes in memory.
    """

    def __init__(self, runner: ModelRunner, room: int, gpu_room: int = 0) -> None:
        super().__init__()
        self._runner, self._room, self._gpu_room = runner, room, gpu_room
        self._products: dict[tuple[object, ...], _Product] = {}  # by the view of each matrix's stand-in
        self._is_loaded = False

    def start(self, length: int) -> Step:
        """Start a batch of sequences that will have at most `length` tokens. The runner must be loaded."""
        runner = self._runner
        if not self._is_loaded:
            self._load()
        steps = CachedSteps(runner, self._multiply, length)
        options = {cache_keyword(runner): steps.cache, "use_cache": True, "return_dict": True}

        def step(tokens: torch.Tensor) -> torch.Tensor:
            with located(runner.name), translating_errors("its model to write a text"), torch.no_grad():
                with steps:
                    output = runner.model(input_ids=tokens[:, None].to(runner.device), **options)
                check_finite(output.logits, "a logit")
            return output.logits[:, 0]

        return step

    def _load(self) -> None:
        runner, self._is_loaded = self._runner, True
        self.callback(self._products.clear)
        output = runner.model.get_output_embeddings().weight
        if pieces := [_packed(rows) for _, rows in runner.streamed_rows(output)]:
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
            self._products[view_of(view)] = self._product(_packed(weight))
        layer.release()

    def _product(self, packed: torch.Tensor) -> _Product:
        if packed.nbytes <= self._gpu_room:
            self._gpu_room -= packed.nbytes
            return partial(_multiply_packed, packed.to(self._runner.device))
        if packed.nbytes <= self._room:
            self._room -= packed.nbytes
            return partial(_multiply_packed, packed)
        spilled = self._runner.spill.store(packed)
        return lambda x: _multiply_packed(spilled.load(), x)

    def _multiply(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if (product := self._products.get(view_of(weight))) is None:
            return self._runner.multiply(x, weight, bias)
        return product(x) if bias is None else product(x).add_(bias)


def _packed(weight: torch.Tensor) -> torch.Tensor:
    """Return a matrix on the CPU, as blocks if its rows hold them."""
    weight = weight.cpu()
    return encode(weight, _Q8_0, torch.get_num_threads()) if _Q8_0.fits(weight.shape) else weight


def _multiply_packed(packed: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if packed.dtype is not torch.uint8:
        return functional.linear(x, packed.to(x.device))
    if not x.is_cpu:
        x, parts = x.bfloat16(), packed.split(_DECODED_AT_ONCE // x.shape[-1])
        return torch.cat([functional.linear(x, _decoded(part.to(x.device))) for part in parts], -1).float()
    result = torch.empty(*x.shape[:-1], len(packed))
    arrays = x.contiguous().numpy(), packed.numpy()
    _kernels.linear(*arrays, _Q8_0.name, result.numpy(), len(packed), x.shape[-1], *kernel_threads(), True)
    return result


def _decoded(packed: torch.Tensor) -> torch.Tensor:
    """Return Q8_0 blocks as bfloat16, on their own device. Each is a float16 scale and then its codes."""
    blocks = packed.unflatten(1, (-1, _Q8_0.block_bytes))
    scales, codes = blocks[..., :2].view(torch.float16), blocks[..., 2:].view(torch.int8)
    return (codes * scales.bfloat16()).flatten(1)
