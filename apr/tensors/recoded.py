"""The lazy op that quantizes, dequantizes or casts a tensor."""

import math

from apr.dtypes import DTYPES
from apr.errors import QuantizationError, located
from apr.quant.recode import recode
from apr.tensors.data import GroupedData
from apr.tensors.source import Tensor


def recoded(tensor: Tensor, dtype: str, place: str, importance: bytes | None = None) -> Tensor:
    """`tensor` in another type. `place` starts error messages; `importance` is a float32 for each column."""
    if dtype == tensor.dtype:
        return tensor
    with located(place):
        return tensor._replace(dtype=dtype, data=RecodedData(tensor, dtype, place, importance))


class RecodedData(GroupedData):
    def __init__(self, tensor: Tensor, dtype: str, place: str, importance: bytes | None) -> None:
        self._tensor = tensor
        self._from = tensor.decodable_type()
        self._to = DTYPES[dtype]
        self._place = place
        self._importance = importance
        self.size = self._to.nbytes(tensor.shape)
        self.unit = self._to.block_bytes
        # The fewest elements that can be recoded alone. An importance matrix weighs whole rows.
        blocks = math.lcm(self._from.block_length, self._to.block_length)
        self._group_length = tensor.shape[-1] if importance else blocks
        self._source_group = self._from.nbytes([self._group_length])
        self.group = self._to.nbytes([self._group_length])

    def expect(self, start: int, stop: int) -> None:
        if start < stop:
            first, last = self.groups_of(start, stop)
            self._tensor.data.expect(first * self._source_group, last * self._source_group)

    def compute(self, first: int, last: int, out: memoryview) -> None:
        importance = memoryview(self._importance) if self._importance else None
        shape, position = self._tensor.shape, first * self._group_length
        with self._tensor.data.borrow(first * self._source_group, last * self._source_group) as values:
            try:
                recode(values, self._from, out, self._to, shape=shape, first=position, importance=importance)
            except QuantizationError as error:
                raise QuantizationError(f"{self._place}: {error}") from None
