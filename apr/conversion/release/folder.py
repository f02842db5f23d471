"""A release's folder: the record of what apr has finished in it, and keeping everyone else's files safe."""

import errno
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

import msgspec

from apr.byte_sizes import format_size
from apr.errors import FormatError
from apr.evaluation.result import Evaluation
from apr.storage.locks import is_at, try_lock
from apr.storage.sinks import AtomicFile
from apr.tensors.shards import unsharded

Item = TypeVar("Item")

RECORD, WORK = ".apr-release.json", ".apr-release.work"
_LOCK = "lock"


class File(msgspec.Struct):
    size: int
    sha256: str


class Quality(msgspec.Struct):
    key: str  # of the text
    own: Evaluation
    original_perplexity: float


class Entry(msgspec.Struct, omit_defaults=True):
    """One model, projector or importance matrix. While it is being written, it has no key and no files."""

    key: str = ""  # a digest of all that decides its bytes
    files: dict[str, File] = {}
    bits_per_weight: float = 0
    quality: Quality | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


class _Record(msgspec.Struct):
    """It may be uploaded with the folder, so it holds no path."""

    entries: dict[str, Entry] = {}  # by name, without shard numbers
    pages: dict[str, list[str]] = {}  # the README and the like, with the SHA-256 that each may have


class Folder:
    def __init__(self, path: str, *, sync: bool) -> None:
        self.path, self.work = path, os.path.abspath(os.path.join(path, WORK))
        self._sync = sync
        self._record = _read_record(self / RECORD)
        self.entries = self._record.entries

    def __truediv__(self, name: str) -> str:
        return os.path.join(self.path, name)

    def files_of(self, name: str) -> list[str]:
        """Those that are there: the head or the one file first, and then the parts in order."""
        found = (other for other in os.listdir(self.path) if unsharded(other) == name)
        return sorted(found, key=lambda other: (other != name, other))

    def check_free(self, name: str) -> None:
        """Raise if writing this entry could replace a file that no release wrote."""
        entry = self.entries.get(name)
        for found in self.files_of(name):
            if entry is None or (entry.key and found not in entry.files):
                message = "it is in the way, and apr release did not write it; move it, or use another folder"
                raise FileExistsError(errno.EEXIST, message, self / found)

    def looks_whole(self, name: str) -> bool:
        """All that can be told without reading its files."""
        files = self.entries[name].files
        if not files or files.keys() - set(self.files_of(name)):
            return False
        with suppress(FileNotFoundError):
            return all(os.path.getsize(self / path) == file.size for path, file in files.items())
        return False

    def check_space(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.path).free):
            message = f"the release needs {format_size(needed)} of disk, and {format_size(free)} is free"
            raise OSError(errno.ENOSPC, f"{message}; make room, or ask for fewer files", self.path)

    def begin(self, name: str) -> None:
        """Call this before writing an entry. The pages go, since they describe the files that were there."""
        self.check_free(name)
        self.remove_pages(keep=())
        self.entries[name] = Entry()
        self.save()

    def finish(self, name: str, key: str, digests: Mapping[str, str], bits_per_weight: float = 0) -> None:
        """`digests` has the SHA-256 of each of its files."""
        files = {path: File(os.path.getsize(self / path), digest) for path, digest in digests.items()}
        self.entries[name] = Entry(key, files, bits_per_weight)
        self.save()

    def write_page(self, name: str, content: bytes) -> str:
        """Returns the name used, which is another if the user has written or edited a file of this one."""
        stem, suffix = os.path.splitext(name)
        others = (f"{stem}.apr{number if number > 1 else ''}{suffix}" for number in itertools.count(1))
        name = next(
            each
            for each in itertools.chain([name], others)
            if self._is_own_page(each) or not os.path.lexists(self / each)
        )
        pages, digest = self._record.pages, hashlib.sha256(content).hexdigest()
        if pages.get(name) != [digest] or not os.path.exists(self / name):
            pages[name] = [*pages.get(name, ()), digest]
            self.save()
            self._write(name, content)
            pages[name] = [digest]
        return name

    def remove_pages(self, *, keep: Collection[str]) -> None:
        for name in self._record.pages.keys() - set(keep):
            if self._is_own_page(name):
                os.unlink(self / name)
            del self._record.pages[name]

    def save(self) -> None:
        record = _Record(_by_name(self.entries), _by_name(self._record.pages))
        self._write(RECORD, json.dumps(msgspec.to_builtins(record), indent=1).encode() + b"\n")

    def _is_own_page(self, name: str) -> bool:
        path = self / name
        if name not in self._record.pages or name not in os.listdir(self.path):
            return False
        if os.path.islink(path) or not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() in self._record.pages[name]

    def _write(self, name: str, content: bytes) -> None:
        with AtomicFile(self / name, sync=self._sync) as sink:
            sink.write_at(0, content)


@contextmanager
def opened_folder(path: str, *, sync: bool) -> Iterator[Folder]:
    """The folder, locked. Its work folder outlives a failure if it holds anything, for the next run."""
    work, existed = os.path.join(path, WORK), os.path.isdir(path)
    if not existed and os.path.lexists(path):
        raise NotADirectoryError(errno.ENOTDIR, "it is not a folder", path)
    os.makedirs(work, exist_ok=True)
    with open(lock_path := os.path.join(work, _LOCK), "ab") as lock:
        if not (try_lock(lock.fileno()) and is_at(lock_path, lock.fileno())):
            raise OSError(errno.EBUSY, "another release is being written there; wait for it", path)
        try:
            yield Folder(path, sync=sync)
            for name in {*os.listdir(work)} - {_LOCK}:
                shutil.rmtree(os.path.join(work, name), ignore_errors=True)
        finally:
            with suppress(OSError):
                os.unlink(lock_path)
            lock.close()
            for empty in (*(each for each, _, _ in os.walk(work, topdown=False)), *[path] * (not existed)):
                with suppress(OSError):
                    os.rmdir(empty)


def _read_record(path: str) -> _Record:
    try:
        with open(path, "rb") as file:
            return msgspec.convert(json.load(file), _Record)
    except FileNotFoundError:
        return _Record()
    except (ValueError, msgspec.ValidationError) as error:
        raise FormatError(f"{path} is damaged ({error}); remove it and the release's files") from None


def _by_name(items: Mapping[str, Item]) -> dict[str, Item]:
    return {name: items[name] for name in sorted(items)}
