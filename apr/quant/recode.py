"""The one entry to the kernels that change a run of elements from one type to another. It needs no NumPy."""

import math
from typing import TYPE_CHECKING

from apr import _kernels
from apr.dtypes import DType
from apr.errors import QuantizationError

if TYPE_CHECKING:
    from apr._kernels import _Bytes


def recode(
    src: "_Bytes",
    src_type: DType,
    dst: "_Bytes",
    dst_type: DType,
    *,
    shape: tuple[int, ...],
    first: int = 0,
    importance: "_Bytes | None" = None,
    threads: int = 1,
) -> None:
    """Quantize, dequantize, cast or requantize whole blocks from `src` into `dst`.

    `shape` is the whole tensor's, and `first` the flat index of the run's first element. `importance` is
    one float32 for each column. A QuantizationError names the first element that `dst_type` cannot hold.
    """
    if importance is not None:
        size, columns = memoryview(importance).nbytes, shape[-1] if shape else 1  # type: ignore[arg-type]
        if size != 4 * columns:
            raise ValueError(
                f"importance must have one weight for each of {columns} columns, not {size // 4}"
            )
    fault = _kernels.recode(src, src_type.name, dst, dst_type.name, importance, first, threads)
    if fault is not None:
        index, value = fault
        raise QuantizationError(
            f"the value at index {_unravel(first + index, shape)} is {value:g}, {_cause(value, dst_type)}"
        )


def _unravel(index: int, shape: tuple[int, ...]) -> list[int]:
    position = []
    for length in reversed(shape):
        index, coordinate = divmod(index, length)
        position.append(coordinate)
    return position[::-1]


def _cause(value: float, target: DType) -> str:
    if not math.isfinite(value):
        return (
            f"and {target.name} holds only finite values: mend the weights, or keep this tensor unquantized"
        )
    if target.quantized:
        return f"too large for the float16 scales of {target.name}: keep this tensor unquantized"
    return f"too large for {target.name}: choose a type with a wider range"
