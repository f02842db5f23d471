"""The lazy steps that move a tensor's elements between Hugging Face's order and llama.cpp's."""

import threading
from collections.abc import Callable
from typing import Any

from apr import _kernels
from apr.storage.pages import allocate
from apr.tensors.data import Data, GroupedData
from apr.tensors.source import Tensor


class _Rearranged(GroupedData):
    """The bytes of `source` in another order."""

    def __init__(self, source: Data, group: int, unit: int) -> None:
        self._source = source
        self.group = group
        self.size = source.size
        self.unit = unit


class _ReorderedHeads(_Rearranged):
    """Each head as a grid of whole rows, transposed. Rows stay whole, so quantized ones lose nothing."""

    def __init__(self, tensor: Tensor, grid: tuple[int, int]) -> None:
        self._grid = grid
        self._row = tensor.data.size // tensor.shape[0]
        super().__init__(tensor.data, self._row * grid[0] * grid[1], tensor.data.unit)

    def expect(self, start: int, stop: int) -> None:
        self._source.expect(start - start % self.group, stop + -stop % self.group)

    def compute(self, first: int, last: int, out: memoryview) -> None:
        (high, wide), size = self._grid, self.group
        with self._source.borrow(first * size, last * size) as heads:
            for at in range(0, len(out), size):
                _kernels.transpose(heads[at : at + size], out[at : at + size], high, wide, self._row, 0, wide)


def interleaved(tensor: Tensor, head_size: int) -> Tensor:
    """Q or K with the two halves of each head taking turns: rows 0 4 1 5 2 6 3 7."""
    return tensor._replace(data=_ReorderedHeads(tensor, (2, head_size // 2)))


def deinterleaved(tensor: Tensor, head_size: int) -> Tensor:
    """The inverse of `interleaved`."""
    return tensor._replace(data=_ReorderedHeads(tensor, (head_size // 2, 2)))


class Transposer:
    """Transposes a model's matrices. Any piece of one needs all its source, so the latest source is kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: tuple[Data, memoryview] | None = None

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor._replace(shape=tensor.shape[::-1], data=_Transposed(tensor, self))

    def whole(self, source: Data) -> memoryview:
        with self._lock:
            if self._latest is None or self._latest[0] is not source:
                self._latest = None
                self._latest = source, _load(source)
            return self._latest[1]

    def holds(self, source: Data) -> bool:
        latest = self._latest
        return latest is not None and latest[0] is source

    def __reduce__(self) -> tuple[Callable[[], "Transposer"], tuple[Any, ...]]:
        return Transposer, ()


def _load(source: Data) -> memoryview:
    view = source.view(0, source.size)
    if view is not None:
        source.check(0, source.size)
        return view
    (buffer,) = allocate([source.size])
    for start, stop in source.pieces():
        source.read_into(start, buffer[start:stop])
    return buffer


class _Transposed(_Rearranged):
    def __init__(self, tensor: Tensor, transposer: Transposer) -> None:
        self._rows, self._columns = tensor.shape
        self._transposer = transposer
        item_size = tensor.decodable_type().block_bytes
        super().__init__(tensor.data, self._rows * item_size, item_size)

    def expect(self, start: int, stop: int) -> None:
        self._source.expect(0, self.size)

    def compute(self, first: int, last: int, out: memoryview) -> None:
        matrix = self._transposer.whole(self._source)
        _kernels.transpose(matrix, out, self._rows, self._columns, self.unit, first, last - first)
        if last == self._columns or not self._transposer.holds(self._source):
            self._source.release(0, self.size)
