"""What every output format offers to a conversion."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from apr import _kernels
from apr.constants import CRC_SIZE, Compression
from apr.storage.sinks import Destination, Sink, open_sink
from apr.tensors.data import Data, in_memory
from apr.tensors.job import Job, Task
from apr.tensors.options import SaveOptions, given, is_on, parse_compression
from apr.tensors.source import Source, Tensor

Part = bytes | Data

_PROTECTION = {"sign", "password", "recipients", "decrypt"}
_TYPES = {"quantize", "tensor_types", "dtype"}


class Target(ABC):
    """A conversion calls `prepare`, chooses the types, and then calls `size` or `write`.

    All that can be known beforehand is refused before `write` makes a file.
    """

    name: ClassVar[str]
    holds: ClassVar[frozenset[str]] = frozenset()
    """Which of the options that depend on the format it can hold; see conversion.targets."""
    keeps_aliases: ClassVar[bool] = False  # or else writes each as a copy
    default_compression: ClassVar[Compression] = Compression.NONE

    destination_name = ""  # set by the conversion, for formats whose files name one another

    def __init__(self, options: SaveOptions) -> None:
        self.options = options
        self.sync = is_on(options, "sync", default=True)

    def compression(self, source: Source) -> Compression:
        """As asked, or the format's default; but a change of protection alone keeps a file's own."""
        asked = given(self.options)
        kept = source.envelope.header and asked & _PROTECTION and not asked & _TYPES
        default = source.envelope.compression if kept else self.default_compression
        return parse_compression(self.options.get("compression"), default)

    def prepare(self, source: Source) -> Source:
        """Rename, reorder or drop what the format needs, and say so in the source's `notes`."""
        return source

    def stored_type(self, name: str, tensor: Tensor, chosen: str) -> str:
        """The type to store in place of the `chosen` one, if the format cannot hold that."""
        return chosen

    @abstractmethod
    def size(self, source: Source) -> int | None:
        """The exact size of the output, or None if only writing it can tell."""

    @abstractmethod
    def write(self, source: Source, destination: Destination, job: Job) -> int:
        """Write the model, and return its size."""


class FlatTarget(Target):
    """A format that is its parts back to back: headers, padding and the tensors as they are."""

    ends_with_crc: ClassVar[bool] = False

    @abstractmethod
    def parts(self, source: Source) -> Sequence[Part]: ...

    def size(self, source: Source) -> int | None:
        return size_of(self.parts(source)) + CRC_SIZE * self.ends_with_crc

    def write(self, source: Source, destination: Destination, job: Job) -> int:
        parts = self.parts(source)
        with open_sink(destination, sync=self.sync) as sink:
            return write_parts(parts, sink, job, end_with_crc=self.ends_with_crc)


def size_of(parts: Sequence[Part]) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.size for part in parts)


def write_parts(parts: Sequence[Part], sink: Sink, job: Job, *, end_with_crc: bool = False) -> int:
    """Write parts back to back, perhaps with the CRC32 of them all, and return the size."""
    placed, size, crc = [], 0, 0
    for part in parts:
        data = in_memory(part) if isinstance(part, bytes) else part
        data.expect(0, data.size)
        placed.append((data, size))
        size += data.size

    def write(task: Task) -> int:
        data, offset = task.subject
        with data.borrow(task.start, task.stop) as piece:
            sink.write_at(offset + task.start, piece)
            return _kernels.crc32(piece) if end_with_crc else 0

    def add_crc(task: Task, piece_crc: int) -> None:
        nonlocal crc
        crc = _kernels.crc32_combine(crc, piece_crc, task.stop - task.start)

    sink.reserve(size)
    tasks = (Task(place, *span) for place in placed for span in place[0].pieces())
    job.run(tasks, size, write, add_crc if end_with_crc else None)
    if not end_with_crc:
        return size
    sink.write_at(size, struct.pack("<I", crc))
    return size + CRC_SIZE
