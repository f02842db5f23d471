"""The modules that compute with quantized weights."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.autograd import forward_ad

from apr.quant.linear import multiply, panels, product_shape, suits_blas
from apr.quant.tensor import QuantizedTensor
from apr.torch.weight import QuantizedWeight, ReadOnlyWeight, floats_of


class _OpenMpPool:
    """torch's OpenMP threads. The kernels run on them, since they busy-wait and would starve others."""

    address = 0

    @classmethod
    def find(cls) -> None:
        if "parallel backend: OpenMP" in torch.__config__.parallel_info():
            # Looked up through torch's own library, this is the runtime that torch was linked with.
            start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
            cls.address = ctypes.cast(start, ctypes.c_void_p).value or 0

    @classmethod
    def forget(cls) -> None:
        cls.address = 0


_OpenMpPool.find()
os.register_at_fork(after_in_child=_OpenMpPool.forget)  # GNU OpenMP hangs in a forked child.


def _as_numpy(x: torch.Tensor) -> NDArray[Any]:
    if torch._C._is_tracing():  # The tracer would record the kernel's result as a constant.
        raise RuntimeError("a quantized module cannot be traced: fill the model from apr.torch.load instead")
    array: NDArray[Any] = x.numpy()
    return array


def _product(x: torch.Tensor, blocks: QuantizedTensor) -> torch.Tensor:
    # NumPy prepares the arrays, since its calls have far less overhead than torch's.
    array = _as_numpy(x)
    y = np.empty(product_shape(array.shape, blocks), np.float32)
    if suits_blas(array.size, blocks):  # torch's BLAS, since NumPy's has threads of its own
        rows, results = x.reshape(-1, x.shape[-1]), torch.from_numpy(y).view(-1, len(blocks))
        for outputs, panel in panels(blocks, threads=1):
            torch.mm(rows, torch.from_numpy(panel).T, out=results[:, outputs])
    else:
        multiply(np.ascontiguousarray(array), blocks, y, torch.get_num_threads(), _OpenMpPool.address)
    return torch.from_numpy(y)


class _TrackedProduct(torch.autograd.Function):
    """Keeps x's gradient right, for a caller who has not turned gradients off."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, blocks: QuantizedTensor) -> torch.Tensor:
        context.blocks = blocks
        return _product(x.detach(), blocks)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ floats_of(context.blocks, gradient.dtype), None

    @staticmethod
    def jvp(context: Any, tangent: torch.Tensor, _: None) -> torch.Tensor:
        return _product(tangent.detach(), context.blocks)


class _Quantized(nn.Module):
    def _apply(self, change: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and the like. On the CPU the blocks stay, and only the reported dtype changes."""
        weight = self._parameters["weight"]
        if isinstance(weight, QuantizedWeight):
            sample = change(torch.empty(0, dtype=weight.dtype, device="cpu"))
            if sample.is_cpu:  # In place, so that tied weights stay one parameter.
                torch.Tensor.data.__set__(weight, QuantizedWeight(weight.blocks, sample.dtype))
            else:
                weight = nn.Parameter(change(weight.dequantize()), requires_grad=False)
            self._parameters["weight"] = None
            try:
                super()._apply(change, recurse)
            finally:
                self._parameters["weight"] = weight
        else:
            super()._apply(change, recurse)
        return self

    def extra_repr(self) -> str:
        kind = self.weight.blocks.dtype if isinstance(self.weight, QuantizedWeight) else self.weight.dtype
        return f"{super().extra_repr()}, weight={kind}"


class QuantizedLinear(_Quantized, nn.Linear):
    """A Linear that multiplies in float32, straight from its weight's blocks."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = self._parameters["weight"], self._parameters["bias"]  # quicker than attributes
        if type(weight) is not QuantizedWeight or input.is_nested:
            return super().forward(input)
        dtype = input.dtype
        if not dtype.is_floating_point:
            raise TypeError(f"the input must be floating, not {dtype}")
        x = input if dtype is torch.float32 else input.float()
        tracked = x.requires_grad or forward_ad._current_level >= 0
        y = _TrackedProduct.apply(x, weight.blocks) if tracked else _product(x, weight.blocks)
        if bias is not None:
            y += bias
        return y if dtype is torch.float32 else y.to(dtype)


class QuantizedEmbedding(_Quantized, nn.Embedding):
    """An Embedding that dequantizes only the rows that it is asked for."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if type(weight) is not QuantizedWeight:
            return super().forward(input)
        if input.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"ids must be int64 or int32, not {input.dtype}")
        ids = _as_numpy(input)
        if ids.size and not 0 <= ids.min() <= ids.max() < self.num_embeddings:
            raise IndexError(f"ids must be 0 to {self.num_embeddings - 1}, not {ids.min()} to {ids.max()}")
        return floats_of(weight.blocks[ids], weight.dtype)


# By exact type: a subclass may do anything with its weight.
_QUANTIZED = {
    nn.Linear: QuantizedLinear,
    nn.Embedding: QuantizedEmbedding,
    QuantizedLinear: QuantizedLinear,
    QuantizedEmbedding: QuantizedEmbedding,
}


class Slot(NamedTuple):
    """Where a module holds a parameter or a buffer. `name` is as in the model's state dict."""

    name: str
    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    @property
    def persistent(self) -> bool:
        return self.attribute not in self.module._non_persistent_buffers_set

    @property
    def accepts_quantized(self) -> bool:
        renormalizes = getattr(self.module, "max_norm", None) is not None
        is_weight = self.attribute == "weight" and "weight" in self.module._parameters
        return is_weight and type(self.module) in _QUANTIZED and not renormalizes


def tied_slots(model: nn.Module) -> Iterator[list[Slot]]:
    """For each of a model's tensors, every slot that holds it."""
    groups: dict[int, list[Slot]] = defaultdict(list)
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                groups[id(tensor)].append(Slot(f"{prefix}.{attribute}".removeprefix("."), module, attribute))
    return iter(groups.values())


def place(tensor: torch.Tensor, slots: list[Slot]) -> None:
    """Put one tensor in tied slots. It stays quantized if all their modules can compute with blocks."""
    quantized = isinstance(tensor, QuantizedWeight) and all(slot.accepts_quantized for slot in slots)
    if isinstance(tensor, ReadOnlyWeight) and not quantized:
        tensor = tensor.dequantize()
    former = slots[0].tensor
    if isinstance(former, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=former.requires_grad and not quantized)
    for _, module, attribute in slots:
        setattr(module, attribute, tensor)
        if quantized:  # The module stays the same object, with its hooks and every reference to it.
            module.__class__ = _QUANTIZED[type(module)]
