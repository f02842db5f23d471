"""The lazy step that quantizes, dequantizes or casts a tensor."""

from apr.constants import CHUNK_TARGET
from apr.dtypes import DTYPES
from apr.errors import QuantizationError, located
from apr.quant.recode import recode
from apr.storage.scratch import Scratch
from apr.tensors.data import Data
from apr.tensors.source import Tensor


def recoded(tensor: Tensor, dtype: str, place: str, importance: bytes | None = None) -> Tensor:
    """`tensor` in another type. `place` starts error messages; `importance` is a float32 for each column."""
    if dtype == tensor.dtype:
        return tensor
    with located(place):
        return tensor._replace(dtype=dtype, data=RecodedData(tensor, dtype, place, importance))


class RecodedData(Data):
    def __init__(self, tensor: Tensor, dtype: str, place: str, importance: bytes | None) -> None:
        self._tensor = tensor
        self._from = tensor.decodable_type()
        self._to = DTYPES[dtype]
        self._place = place
        self._importance = importance
        self.size = self._to.nbytes(tensor.shape)
        self.unit = self._to.block_bytes
        # The fewest elements that can be recoded alone. An importance matrix weighs whole rows.
        self._group = tensor.shape[-1] if importance else max(self._from.block_length, self._to.block_length)
        self._group_in = self._from.nbytes([self._group])
        self._group_out = self._to.nbytes([self._group])

    @property
    def step(self) -> int:
        return max(1, CHUNK_TARGET // self._group_out) * self._group_out

    def _groups(self, start: int, stop: int) -> tuple[int, int]:
        return start // self._group_out, -(-stop // self._group_out)

    def expect(self, start: int, stop: int) -> None:
        if start < stop:
            first, last = self._groups(start, stop)
            self._tensor.data.expect(first * self._group_in, last * self._group_in)

    def read_into(self, start: int, out: memoryview) -> None:
        if not len(out):
            return
        first, last = self._groups(start, start + len(out))
        if (last - first) * self._group_out == len(out):
            self._recode(first, last, out)
            return
        with Scratch((last - first) * self._group_out) as buffer:
            self._recode(first, last, buffer)
            out[:] = buffer[start - first * self._group_out :][: len(out)]

    def _recode(self, first: int, last: int, out: memoryview) -> None:
        importance = memoryview(self._importance) if self._importance else None
        shape, position = self._tensor.shape, first * self._group
        with self._tensor.data.borrow(first * self._group_in, last * self._group_in) as values:
            try:
                recode(values, self._from, out, self._to, shape=shape, first=position, importance=importance)
            except QuantizationError as error:
                raise QuantizationError(f"{self._place}: {error}") from None
