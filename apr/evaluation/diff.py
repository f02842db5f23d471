"""Comparing two models tensor by tensor, a piece at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apr.checkpoints import unpack, with_own_adapter
from apr.checkpoints.gguf_scales import scaled_weights
from apr.checkpoints.quantization_config import declared_scheme, saved_by_mlx
from apr.constants import CHUNK_TARGET, ESTIMATOR_FILE
from apr.dtypes import DTYPES
from apr.errors import FormatError, UnsupportedError
from apr.evaluation.naming import match_names
from apr.quant.arrays import numpy_dtype
from apr.tensors.job import Job, Task
from apr.tensors.recoded import recoded
from apr.tensors.source import Source, Tensor

_PIECE = 1 << 17  # elements: a whole number of every type's blocks


@dataclass
class Difference:
    """How one tensor differs. The errors are None where the values cannot be compared."""

    name: str
    dtypes: tuple[str, str]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    relative_rmse: float | None = None
    largest_error: float | None = None


@dataclass
class Comparison:
    """The result of `compare`. `different` has the worst first; `compared` counts the shared names."""

    only_in_a: list[str]
    only_in_b: list[str]
    different: list[Difference]
    identical: int
    compared: int
    notes: list[str]

    @property
    def same(self) -> bool:
        return not (self.only_in_a or self.only_in_b or self.different)


@dataclass
class _Pair:
    name: str
    a: Tensor
    b: Tensor
    bytes_differ: bool = False
    squared_error: float = 0
    squared_norm: float = 0
    largest_error: float = 0

    @property
    def decodable(self) -> bool:
        return self.a.dtype in DTYPES and self.b.dtype in DTYPES


def compare(a: Source, b: Source, job: Job) -> Comparison:
    """Compare two models. Across namings, equal values in a wider type count as identical."""
    a, b, notes = _unpacked(a, b)
    matched = match_names(_with_value(a), _with_value(b))
    a, b = replace(a, tensors=matched.a), replace(b, tensors=matched.b)
    shared = [_Pair(name, tensor, b.tensors[name]) for name, tensor in a.tensors.items() if name in b.tensors]
    a.allow_decoding(sum(pair.a.data.size for pair in shared))
    b.allow_decoding(sum(pair.b.data.size for pair in shared))
    same_shape = [pair for pair in shared if pair.a.shape == pair.b.shape]
    for pair in same_shape:
        pair.bytes_differ = (pair.a.dtype, pair.a.data.size) != (pair.b.dtype, pair.b.data.size)
    alike = [pair for pair in same_shape if not pair.bytes_differ]
    sizes = [pair.a.data.size for pair in alike]
    job.run(_tasks(alike, sizes, CHUNK_TARGET), sum(sizes), _compare_bytes)
    unlike = [pair for pair in same_shape if pair.bytes_differ and pair.decodable]
    elements = [pair.a.elements for pair in unlike]
    job.run(_tasks(unlike, elements, _PIECE), sum(elements), _sums, _add_sums)

    different = [_difference(pair) for pair in shared if pair.bytes_differ or pair.a.shape != pair.b.shape]
    notes += matched.notes
    if matched.mapped and (retyped := sum(row.largest_error == 0 for row in different)):
        different = [row for row in different if row.largest_error != 0]
        notes.append(f"{retyped:,} of the identical tensors hold their values in another type")
    different.sort(key=lambda row: -math.inf if row.relative_rmse is None else -row.relative_rmse)
    only_in_a = [name for name in a.tensors if name not in b.tensors]
    only_in_b = [name for name in b.tensors if name not in a.tensors]
    return Comparison(only_in_a, only_in_b, different, len(shared) - len(different), len(shared), notes)


def _unpacked(a: Source, b: Source) -> tuple[Source, Source, list[str]]:
    """Unpack both models and return them with notes, unless they are packed in the same way."""
    a.allow_decoding(0)
    b.allow_decoding(0)
    a, b = with_own_adapter(a), with_own_adapter(b)
    if all(form(a) == form(b) for form in (declared_scheme, scaled_weights, saved_by_mlx)):
        return a, b, []
    sources, notes = [a, b], list[str]()
    for index, source in enumerate(sources):
        try:
            sources[index] = unpack(source)
            notes += [f"{source.name}: {note}" for note in sources[index].notes[len(source.notes) :]]
        except (FormatError, UnsupportedError) as error:
            notes.append(f"compared as it is stored: {error}")
    return sources[0], sources[1], notes


def _with_value(source: Source) -> Source:
    """Return the source with a plain file's payload or an estimator's archive as its one tensor of bytes."""
    value = source.files[ESTIMATOR_FILE] if source.holds_estimator else source.value
    if value is None:
        return source
    return replace(source, tensors={"(payload)": Tensor("U8", (value.size,), value)})


def _difference(pair: _Pair) -> Difference:
    row = Difference(pair.name, (pair.a.dtype, pair.b.dtype), (pair.a.shape, pair.b.shape))
    if pair.a.shape == pair.b.shape and pair.decodable:
        row.relative_rmse, row.largest_error = 0, pair.largest_error
        if pair.squared_error:
            ratio = pair.squared_error / pair.squared_norm if pair.squared_norm else math.inf
            row.relative_rmse = math.inf if math.isnan(ratio) else math.sqrt(ratio)
    return row


def _tasks(pairs: list[_Pair], lengths: list[int], step: int) -> Iterator[Task]:
    """Announce that the pairs will be read whole, and cut each one's length into tasks."""
    for pair in pairs:
        for tensor in (pair.a, pair.b):
            tensor.data.expect(0, tensor.data.size)
    return (
        Task(pair, start, min(length, start + step))
        for pair, length in zip(pairs, lengths, strict=True)
        for start in range(0, length, step)
    )


def _compare_bytes(task: Task) -> None:
    pair = task.subject
    if not pair.bytes_differ:
        with pair.a.data.borrow(*task[1:]) as a, pair.b.data.borrow(*task[1:]) as b:
            if not np.array_equal(np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8)):
                pair.bytes_differ = True


def _add_sums(task: Task, sums: tuple[float, float, float]) -> None:  # In task order, so sums are repeatable.
    pair = task.subject
    pair.squared_error += sums[0]
    pair.squared_norm += sums[1]
    pair.largest_error = max(pair.largest_error, sums[2])


def _sums(task: Task) -> tuple[float, float, float]:
    """Return a piece's squared error, A's squared norm and largest error. A lone NaN counts as infinite."""
    pair = task.subject
    with np.errstate(all="ignore"):
        a, b = _values(pair.a, task.start, task.stop), _values(pair.b, task.start, task.stop)
        error, size = np.abs(a - b), np.abs(a)
        if not np.isfinite(error.max()):
            error[np.isnan(error)] = math.inf
            error[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
            size[~np.isfinite(size)] = 0
        return float(np.square(error).sum()), float(np.square(size).sum()), float(error.max())


def _values(tensor: Tensor, start: int, stop: int) -> NDArray[Any]:
    if DTYPES[tensor.dtype].quantized:
        tensor = recoded(tensor, "F32", "")
    dtype = numpy_dtype(DTYPES[tensor.dtype])
    # Long doubles tell neighbouring 64-bit integers apart, where the platform has them.
    real = np.longdouble if tensor.dtype in ("I64", "U64") else np.float64
    with tensor.data.borrow(start * dtype.itemsize, stop * dtype.itemsize) as piece:
        return np.frombuffer(piece, dtype).astype(np.complex128 if dtype.kind == "c" else real)
