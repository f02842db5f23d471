"""Arrays as torch tensors, the quantized ones included."""

from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray

from apr.quant.functions import dequantize
from apr.quant.tensor import QuantizedTensor

_aten = torch.ops.aten


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """A tensor on a writable array's memory. torch has no read-only tensors, so a map must never get here."""
    if hasattr(np, array.dtype.name):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


class QuantizedWeight(torch.Tensor):
    """Blocks in the guise of a read-only floating tensor, for code that looks at a module's weight.

    It has no storage, so torch cannot write to the mapped file. An operation gets a dequantized copy.
    """

    blocks: QuantizedTensor

    def __new__(cls, blocks: QuantizedTensor, dtype: torch.dtype) -> Self:
        weight: Self = torch.Tensor._make_wrapper_subclass(cls, blocks.shape, dtype=dtype, device="cpu")
        weight.blocks = blocks
        return weight

    def dequantize(self) -> torch.Tensor:
        return floats_of(self.blocks, self.dtype)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation in (_aten.alias.default, _aten.detach.default):
            return cls(args[0].blocks, args[0].dtype)
        if operation is _aten._to_copy.default:
            dtype, device = kwargs.get("dtype") or args[0].dtype, torch.device(kwargs.get("device") or "cpu")
            if dtype.is_floating_point and device.type == "cpu":
                return cls(args[0].blocks, dtype)
        declared = operation._schema.arguments
        given = {parameter.name: value for parameter, value in zip(declared, args, strict=False)} | kwargs
        written = {each.name for each in declared if each.alias_info and each.alias_info.is_write}
        _replace_weights([given.get(name) for name in written], cls._refuse)
        return operation(
            *_replace_weights(args, cls.dequantize),
            **{name: _replace_weights(value, cls.dequantize) for name, value in kwargs.items()},
        )

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            f"this weight is {self.blocks.dtype} blocks, which are read-only and have no floats in memory: "
            "use its dequantize(), or save it with apr.torch.save"
        )

    # These would change a temporary copy, or hand out the address of nothing.
    __setitem__ = data_ptr = untyped_storage = storage = numpy = _refuse
    data = property(torch.Tensor.detach, _refuse)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _rebuild, (self.blocks, self.dtype, isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return _rebuild(*self.__reduce_ex__(None)[1])

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.blocks.dtype}, shape={self.blocks.shape}, dtype={self.dtype})"


def floats_of(blocks: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    # One thread, since torch's own are spinning on the other cores.
    return torch.from_numpy(dequantize(blocks, threads=1)).to(dtype)


def _rebuild(blocks: QuantizedTensor, dtype: torch.dtype, is_parameter: bool) -> torch.Tensor:
    weight = QuantizedWeight(blocks, dtype)
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def _replace_weights(value: Any, replace: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_replace_weights(item, replace) for item in value]
    return replace(value) if isinstance(value, QuantizedWeight) else value
