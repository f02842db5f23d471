"""Seekable file objects and URLs, of which only the needed ranges are fetched."""

import bisect
import errno
import os
import posixpath
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any
from urllib.parse import quote, urlsplit

from apr import _kernels
from apr.constants import ALIGNMENT, MIB
from apr.errors import needs_extra
from apr.storage.base import Storage
from apr.storage.pinned import PinnedFile
from apr.storage.watch import note_read

_REQUEST_SIZE = 16 * MIB
_REPLIES_KEPT = 4


class FileObject(Storage):
    """A caller's binary file object, from its first byte. It stays the caller's to close."""

    def __init__(self, file: IO[bytes]) -> None:
        name = getattr(file, "name", None)
        self.name = name if isinstance(name, str) else "<file object>"
        if not isinstance(file.read(0), bytes):
            raise TypeError(f"{self.name} must be opened in binary mode ('rb')")
        if hasattr(file, "seekable") and not file.seekable():
            raise ValueError(f"{self.name} cannot seek; read it whole and use load_from_bytes")
        file.seek(0, os.SEEK_END)
        self.size = file.tell()
        self._file = file
        self._lock = threading.Lock()
        with suppress(AttributeError, OSError):  # It may have no descriptor.
            self.pinned = PinnedFile(self.name, os.fstat(file.fileno()))
            self.pinned.fstat = lambda: os.fstat(file.fileno())

    def watch(self) -> None:
        if self.pinned:
            note_read(self.pinned)

    def _fill(self, offset: int, out: memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            while len(out) and (data := self._file.read(len(out))):
                out[: len(data)] = data
                out = out[len(data) :]
        self.watch()
        if len(out):
            raise OSError(errno.EIO, f"it ended before its {self.size:,} bytes", self.name)


class _Replies:
    """The latest replies of all URLs together, so that a model of many shards keeps no more than one file."""

    def __init__(self) -> None:
        self._kept: list[tuple[Storage, int, bytes]] = []

    def find(self, owner: Storage, offset: int) -> memoryview | None:
        for storage, start, reply in self._kept:
            if storage is owner and start <= offset < start + len(reply):
                return memoryview(reply)[offset - start :]
        return None

    def keep(self, owner: Storage, start: int, reply: bytes) -> None:
        self._kept = [*self._kept, (owner, start, reply)][-_REPLIES_KEPT:]

    def forget(self, owner: Storage) -> None:
        self._kept = [kept for kept in self._kept if kept[0] is not owner]


_replies = _Replies()


class Url(Storage):
    """A file that fsspec reaches. Expected ranges that touch are fetched in one request."""

    remote = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        with needs_extra("remote", "reading a URL"):
            import fsspec

        self._url, self._options = url, dict(options)
        parts = urlsplit(url)
        # Credentials and signed queries stay out of messages.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._lock = threading.Lock()
        self._expected: list[tuple[int, int]] = []
        with self._as_os_error():
            self._system, self._path = fsspec.core.url_to_fs(url, **options)
            size = self._system.size(self._path)
        if size is None:
            raise OSError(errno.EIO, "the server does not tell the file's size; download it first", self.name)
        self.size = size

    @contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "not found, or out of reach", self.name) from None
        except Exception as error:  # Each protocol's client has errors of its own.
            cause = re.sub(r"\w+://[^\s'\"]+", lambda _: self.name, str(error)) or type(error).__name__
            raise OSError(errno.EIO, f"cannot be fetched: {cause}", self.name) from None

    def expect(self, offset: int, size: int) -> None:
        with self._lock:
            spans = self._expected
            start, stop = offset, offset + size
            first = last = bisect.bisect_left(spans, start - ALIGNMENT, key=lambda span: span[1])
            while last < len(spans) and spans[last][0] <= stop + ALIGNMENT:
                start, stop = min(start, spans[last][0]), max(stop, spans[last][1])
                last += 1
            spans[first:last] = [(start, stop)]

    def _fill(self, offset: int, out: memoryview) -> None:
        while len(out):
            data = _replies.find(self, offset)  # without waiting for another thread's request
            if data is None:
                with self._lock:
                    data = self._reply_at(offset, len(out))
            count = min(len(data), len(out))
            _kernels.copy(data[:count], out[:count])
            offset, out = offset + count, out[count:]

    def _reply_at(self, offset: int, size: int) -> memoryview:
        if kept := _replies.find(self, offset):
            return kept
        start, stop = self._take_request(offset, size)
        with self._as_os_error():
            reply = self._system.cat_file(self._path, start=start, end=stop)
        if len(reply) == self.size:
            start = 0  # A server that ignores Range sends everything, so once is enough.
        elif len(reply) != stop - start:
            message = f"asked for {stop - start:,} bytes at {start:,} and got {len(reply):,}; try again"
            raise OSError(errno.EIO, message, self.name)
        _replies.keep(self, start, reply)
        return memoryview(reply)[offset - start :]

    def _take_request(self, offset: int, size: int) -> tuple[int, int]:
        """The range to ask for: the expected bytes around `offset`, which are then expected no more."""
        index = bisect.bisect_right(self._expected, offset, key=lambda span: span[1])
        if index == len(self._expected) or self._expected[index][0] > offset:
            return offset, offset + size
        low, high = self._expected[index]
        start = offset - (offset - low) % _REQUEST_SIZE
        stop = min(high, start + _REQUEST_SIZE)
        self._expected[index : index + 1] = [
            span for span in ((low, start), (stop, high)) if span[0] < span[1]
        ]
        return start, stop

    def sibling(self, name: str) -> "Url":
        parts = urlsplit(self._url)
        name = quote(name) if parts.scheme in ("http", "https") else name
        folder = posixpath.dirname(f"{parts.netloc}{parts.path}")
        return Url(
            f"{parts.scheme}://{folder}/{name}{'?' if parts.query else ''}{parts.query}", self._options
        )

    def close(self) -> None:
        _replies.forget(self)

    def __reduce__(self) -> tuple[type["Url"], tuple[str, dict[str, Any]]]:
        return Url, (self._url, self._options)
