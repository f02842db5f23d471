"""Where written bytes go: memory, or a temporary file that replaces its destination once complete."""

import errno
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from apr.constants import GIB, MIB
from apr.storage import system
from apr.storage.base import Bytes
from apr.storage.output import Output
from apr.storage.staging import create_staging, errors_naming

_WRITEBACK_STEP = 16 * MIB


class Sink(ABC):
    """Takes bytes at any offset from any thread; gaps are zeros. `with` commits it, or aborts on an error."""

    @abstractmethod
    def write_at(self, offset: int, data: Bytes) -> None: ...

    def reserve(self, size: int) -> None:  # noqa: B027
        """Note that the file will have at least `size` bytes."""

    def commit(self) -> None:  # noqa: B027
        """Make what was written the destination's content."""

    def abort(self) -> None:  # noqa: B027
        """Drop what was written."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.commit()
        else:
            self.abort()


class MemorySink(Sink):
    """Collects a file in memory."""

    def __init__(self) -> None:
        self._pieces: dict[int, bytes] = {}

    def write_at(self, offset: int, data: Bytes) -> None:
        if len(data):
            self._pieces[offset] = bytes(data)

    def content(self) -> bytes:
        parts, end = list[bytes](), 0
        for offset, piece in sorted(self._pieces.items()):
            parts += (bytes(offset - end), piece)
            end = offset + len(piece)
        return b"".join(parts)


class FileSink(Sink):
    """Writes a new file, through a descriptor that it then owns."""

    _descriptor = -1

    def __init__(self, descriptor: int, name: str, *, sync: bool) -> None:
        self._descriptor = descriptor
        self._name = name
        self._sync = sync
        self._unsynced = 0

    @classmethod
    def create(cls, path: str, *, sync: bool) -> "FileSink":
        return cls(system.open_file(path, os.O_RDWR | os.O_CREAT | os.O_EXCL), path, sync=sync)

    @classmethod
    def reopen(cls, path: str, mode: int) -> "FileSink":
        """Open a file that is written in several visits, and never synced. The first visit makes it."""
        return cls(system.open_file(path, os.O_WRONLY | os.O_CREAT, mode, follow=False), path, sync=False)

    def reserve(self, size: int) -> None:
        # A full disk then shows at once, and the writes skip the file system's allocator.
        if size > MIB:
            with errors_naming(self._name):
                system.reserve(self._descriptor, size)

    def write_at(self, offset: int, data: Bytes) -> None:
        view = memoryview(data)
        self._unsynced += len(view)
        with errors_naming(self._name):
            while len(view):
                count = system.write_at(self._descriptor, view[:GIB], offset)
                offset, view = offset + count, view[count:]
        if self._sync and self._unsynced >= _WRITEBACK_STEP:
            self._unsynced = 0
            system.start_writeback(self._descriptor, offset)

    def commit(self) -> None:
        with errors_naming(self._name), self._aborting_on_error():
            if self._sync:
                system.sync_file(self._descriptor)
            self._close()

    def abort(self) -> None:
        with suppress(OSError):
            self._close()

    def __del__(self) -> None:
        FileSink.abort(self)  # The disk keeps a removed file until it is closed.

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    @contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise


class AtomicFile(FileSink):
    """Replaces its destination on commit. Until then, and after any failure, the old file is untouched."""

    def __init__(self, destination: str | Output, *, sync: bool) -> None:
        self._output = output = Output(destination) if isinstance(destination, str) else destination
        with errors_naming(output.name):
            self._old = replaced_file(output.path)
            output.check_replaceable([output.path])
            self._staging = create_staging(output.path, mode=0o600 if self._old else 0o666)
        # Write through a duplicate, so that an error on closing shows while the file is still locked.
        super().__init__(os.dup(self._staging.descriptor), output.name, sync=sync)

    @property
    def temporary_path(self) -> str:
        return self._staging.path

    def commit(self) -> None:
        output = self._output
        with self._aborting_on_error():
            with errors_naming(self._name):
                if old := replaced_file(output.path) or self._old:
                    system.inherit_access(self._staging.path, old, self._descriptor)
            super().commit()
            with output.committing(), errors_naming(self._name):
                output.check_replaceable([output.path])
                output.move_in(self._staging.path, output.path)
                if self._sync:
                    system.sync_folder(os.path.dirname(output.path))
        self._staging.discard()

    def abort(self) -> None:
        super().abort()
        self._staging.discard()


def replaced_file(path: str) -> system.Permissions | None:
    """Return who may use the file at `path`, or None if there is none. Raise if it cannot be replaced."""
    try:
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not stat.S_ISREG(mode):
            raise OSError(errno.ESPIPE, "not a regular file, so it cannot be replaced")
        system.check_removable(path)
        return system.permissions_of(path)
    except FileNotFoundError:  # Another writer may remove the file between any two of these calls.
        return None


Destination = Output | Sink


def open_sink(destination: Destination, *, sync: bool) -> Sink:
    return AtomicFile(destination, sync=sync) if isinstance(destination, Output) else destination
