"""What every op can do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from apr.tensors.source import Tensor

Shape = tuple[int, ...]
Decode = Callable[[Tensor], Tensor]
"""Gives a tensor as F32. An op calls it only where it cannot keep the type; it may refuse quantized ones."""


class Op(ABC):
    """One step from a checkpoint's tensors towards a GGUF tensor. Axes count from the outermost."""

    @abstractmethod
    def source_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The shapes that `apply` needs, to give these."""

    @abstractmethod
    def apply(self, tensors: Sequence[Tensor], decode: Decode) -> list[Tensor]: ...

    @abstractmethod
    def undo(self, tensors: Sequence[Tensor], decode: Decode) -> list[Tensor]: ...

    def moves_columns(self, shape: Shape) -> bool:
        """Whether a column of the result, which has this shape, is another column of the source."""
        return False


class UnaryOp(Op):
    """An op that treats each tensor alone."""

    def source_shape(self, shape: Shape) -> Shape:
        return shape

    @abstractmethod
    def forward(self, tensor: Tensor, decode: Decode) -> Tensor: ...

    @abstractmethod
    def backward(self, tensor: Tensor, decode: Decode) -> Tensor: ...

    def source_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [self.source_shape(shape) for shape in shapes]

    def apply(self, tensors: Sequence[Tensor], decode: Decode) -> list[Tensor]:
        return [self.forward(tensor, decode) for tensor in tensors]

    def undo(self, tensors: Sequence[Tensor], decode: Decode) -> list[Tensor]:
        return [self.backward(tensor, decode) for tensor in tensors]


def cuttable(tensor: Tensor, axis: int, lengths: Sequence[int], decode: Decode) -> Tensor:
    """The tensor, decoded if pieces of these lengths along an axis would cut through its blocks."""
    if axis < len(tensor.shape) - 1 or math.gcd(*lengths) % tensor.decodable_type().block_length == 0:
        return tensor
    return decode(tensor)


def bytes_along(tensor: Tensor, axis: int, length: int) -> int:
    """The size of `length` consecutive positions along an axis."""
    return tensor.data.size * length // math.prod(tensor.shape[: axis + 1])


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
