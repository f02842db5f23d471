"""Folds QuaRot's online Hadamard transform into the weight that follows it (Ashkboos et al., 2024).

GPTQModel multiplies such a weight's n inputs by T = kron(H, S) / sqrt(n), where H is a Hadamard matrix of
order K from a fixed list, and S is Sylvester's of order n / K. So the plain weight is W T.
"""

import math

import numpy as np
from numpy.typing import NDArray

from apr import _kernels
from apr.checkpoints.scaled import FLOAT_SIZE
from apr.errors import FormatError
from apr.tensors.data import Data, GroupedData

_ORDERS = (172, 156, 140, 108, 60, 52, 36, 28, 40, 20, 12, 1)  # K is the first that divides n.
_SYLVESTER = np.array([[1, 1], [1, -1]])
# The first rows of the four circulant matrices in Williamson's construction.
_WILLIAMSON = {
    52: ("+-+--++++--+-", "+---++++++---", "++-+--++--+-+", "+----+--+----"),
    156: (
        "+++--+-+-----+--++----++--+-----+-+--++",
        "++++---+--++----+-+--+-+----++--+---+++",
        "+++--++-+---+-+--+----+--+-+---+-++--++",
        "+---++-+-+-----+++-++-+++-----+-+-++---",
    ),
    172: (
        "+---++--++++-+-+++-++--++-+++-+-++++--++---",
        "++-++++++----+-+--++-++-++--+-+----++++++-+",
        "+++-+-++--+-+-++++-+----+-++++-+-+--++-+-++",
        "++---++++-+--+--++--------++--+--+-++++---+",
    ),
}


class Unrotated(GroupedData):
    """The product W T, computed lazily for a float32 matrix W with rows of length `columns`."""

    unit = FLOAT_SIZE

    def __init__(self, weight: Data, columns: int, name: str) -> None:
        self._weight, self.size, self.group = weight, weight.size, FLOAT_SIZE * columns
        self._order = next(order for order in _ORDERS if columns % order == 0)
        if (columns // self._order).bit_count() != 1:
            raise FormatError(f"tensor {name!r}: GPTQModel has no rotation for {columns:,} inputs")
        self._transposed = np.ascontiguousarray(hadamard(self._order).T, np.float32)

    def expect(self, start: int, stop: int) -> None:
        first, last = self.groups_of(start, stop)
        self._weight.expect(first * self.group, last * self.group)

    def compute(self, first: int, last: int, out: memoryview) -> None:
        self._weight.read_into(first * self.group, out)
        rows = np.frombuffer(out, np.float32).reshape(last - first, self._order, -1)
        for level in range(rows.shape[2].bit_length() - 1):  # the fast Walsh-Hadamard transform
            pairs = rows.reshape(-1, 2, 1 << level)
            pairs[:, 0], pairs[:, 1] = pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]
        for row in rows:  # NumPy's product would differ from one CPU to the next.
            mixed = np.zeros_like(row)
            _kernels.add_product(mixed, self._transposed, row, self._order, 1 / math.sqrt(row.size))
            row[:] = mixed


def hadamard(order: int) -> NDArray[np.int64]:
    """Return GPTQModel's Hadamard matrix of this order, with the same signs and the same order of rows."""
    if order == 1:
        return np.ones((1, 1), np.int64)
    if order == 40:
        return np.kron(_SYLVESTER, hadamard(20))
    if order in _WILLIAMSON:
        a, b, c, d = (_circulant([1 if sign == "+" else -1 for sign in row]) for row in _WILLIAMSON[order])
        return np.block([[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]])
    if order in (28, 36):  # Paley's second construction
        conference = np.pad(_jacobsthal(order // 2 - 1), (1, 0), constant_values=1)
        conference[0, 0] = 0
        identity = np.eye(order // 2, dtype=np.int64)
        return np.block(
            [[conference + identity, conference - identity], [conference - identity, -conference - identity]]
        )
    matrix = np.pad(-_jacobsthal(order - 1), (1, 0), constant_values=-1)  # Paley's first construction
    matrix[:, 0] = 1
    np.fill_diagonal(matrix, 1)
    return matrix


def _jacobsthal(prime: int) -> NDArray[np.int64]:
    """Return the Jacobsthal matrix, whose element (i, j) is the quadratic character of j - i."""
    squares = {number * number % prime for number in range(prime)}
    return _circulant([0, *(1 if number in squares else -1 for number in range(1, prime))])


def _circulant(row: list[int]) -> NDArray[np.int64]:
    return np.array([np.roll(row, shift) for shift in range(len(row))])
