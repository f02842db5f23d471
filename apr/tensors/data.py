"""`Data`: the bytes of one tensor or attached file, read by range. A lazy op is Data over other Data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from apr import _kernels
from apr.constants import CHUNK_TARGET
from apr.errors import located
from apr.storage.base import Bytes, MemoryStorage, Storage
from apr.storage.scratch import Scratch

CHECKED_STEPS = 4  # `check` copies nothing, so it takes pieces of several steps, for less Python overhead.


class ChunkedFile(Protocol):
    """A file whose chunks are numbered. It checks a run of them at once, whichever tensors they belong to."""

    def content(self) -> memoryview | None:
        """Return a lasting view of the whole file, or None if it cannot be mapped."""

    def runs(self, numbers: range) -> Iterator[tuple[range, int]]:
        """Cut consecutive chunks into runs that are each worth a task. Yield each with its size in bytes."""

    def check_run(self, numbers: range) -> None:
        """Verify the checksums of consecutive chunks in `content`."""


Extent = tuple[ChunkedFile, int, int, int]
"""A file, an offset in it, the number of the chunk that starts there, and the number after the last one."""


class Data(ABC):
    """Bytes that many threads may read at once. A range must lie within `size`, at multiples of `unit`.

    Data that reads a file pickles as a reference to it, which is how work travels to a cluster.
    """

    size: int
    unit: int = 1  # the bytes of one element or block, where a range must not split them

    @abstractmethod
    def read_into(self, start: int, out: memoryview) -> None:
        """Fill `out` with the checked bytes from `start` on."""

    def view(self, start: int, stop: int) -> memoryview | None:
        """Return a lasting view of a range, or None if it must be computed. Call `check` before using it."""
        return None

    def check(self, start: int, stop: int) -> None:  # noqa: B027
        """Verify the checksums of a range that `view` returned, if the format has any."""

    def extent(self) -> Extent | None:
        """Return where the bytes lie, if they are stored unchanged in the chunks of a file."""
        return None

    def release(self, start: int, stop: int) -> None:  # noqa: B027
        """Hint that a range has been used, so its pages need not stay in memory."""

    def expect(self, start: int, stop: int) -> None:  # noqa: B027
        """Hint that a range will be read soon."""

    def seams(self, start: int, stop: int) -> list[int]:
        """Return the offsets in a range where the underlying Data changes. `borrow` copies across those."""
        return []

    @property
    def step(self) -> int:
        """The preferred size of one read, in bytes."""
        return CHUNK_TARGET - CHUNK_TARGET % self.unit

    def pieces(self, start: int = 0, stop: int | None = None, steps: int = 1) -> Iterator[tuple[int, int]]:
        """Yield (start, stop) pairs that cover a range, cut at multiples of `steps * self.step`."""
        stop, step = self.size if stop is None else stop, steps * self.step
        while start < stop:
            end = min(stop, start - start % step + step)
            yield start, end
            start = end

    @contextmanager
    def borrow(self, start: int, stop: int) -> Iterator[memoryview]:
        """Yield a range's checked bytes, valid only inside the block. They are copied only if need be."""
        view = self.view(start, stop)
        if view is None:
            with Scratch(stop - start) as buffer:
                self.read_into(start, buffer)
                yield buffer
        else:
            self.check(start, stop)
            yield view
            self.release(start, stop)

    def read(self) -> bytes:
        """Return all the bytes. The caller must have checked that `size` is reasonable."""
        out = bytearray(self.size)
        self.expect(0, self.size)
        self.read_into(0, memoryview(out))
        return bytes(out)

    def same_bytes(self, other: "Data") -> bool:
        """Return whether both hold the same bytes, comparing a piece at a time. Their units must match."""
        if self.size != other.size:
            return False
        for piece in self.pieces():
            with self.borrow(*piece) as ours, other.borrow(*piece) as theirs:
                if bytes(ours) != bytes(theirs):
                    return False
        return True


class StoredData(Data):
    """A range of a storage's bytes, unchanged."""

    def __init__(self, storage: Storage, offset: int, size: int) -> None:
        storage.check_range(offset, size)
        self._storage = storage
        self._offset = offset
        self.size = size

    def read_into(self, start: int, out: memoryview) -> None:
        with located(self._storage.name):
            self._storage.read_into(self._offset + start, out)

    def view(self, start: int, stop: int) -> memoryview | None:
        return self._storage.view(self._offset + start, stop - start)

    def release(self, start: int, stop: int) -> None:
        self._storage.release(self._offset + start, stop - start)

    def expect(self, start: int, stop: int) -> None:
        self._storage.expect(self._offset + start, stop - start)


class GroupedData(Data):
    """Data that is computed in groups of `group` bytes, such as rows or blocks.

    A read that cuts through a group computes all of it, and trims the result.
    """

    group: int

    @abstractmethod
    def compute(self, first: int, last: int, out: memoryview) -> None:
        """Fill `out` with the groups from `first` up to, but not including, `last`."""

    @property
    def step(self) -> int:
        return max(1, CHUNK_TARGET // self.group) * self.group

    def groups_of(self, start: int, stop: int) -> tuple[int, int]:
        """Return the `first` and `last` that `compute` needs to cover a range of bytes."""
        return start // self.group, -(-stop // self.group)

    def read_into(self, start: int, out: memoryview) -> None:
        if not len(out):
            return
        first, last = self.groups_of(start, start + len(out))
        if (last - first) * self.group == len(out):
            self.compute(first, last, out)
            return
        with Scratch((last - first) * self.group) as buffer:
            self.compute(first, last, buffer)
            _kernels.copy(buffer[start - first * self.group :][: len(out)], out)


def file_data(storage: Storage) -> Data:
    return StoredData(storage, 0, storage.size)


def in_memory(data: Bytes) -> Data:
    return file_data(MemoryStorage(data))
