"""Temporary files and folders beside a destination, which the next run clears if this one is killed.

They have predictable names, so finding them needs no listing of a large folder. A writer locks its own
while it lives; one that nobody has locked is litter.
"""

import errno
import fcntl
import itertools
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SLOTS_ALWAYS_SWEPT = 4
_LONGEST_STEM = 200  # of the 255 bytes that a name may have


@contextmanager
def errors_naming(path: str, *, only_within: str | None = None) -> Iterator[None]:
    """Make an OSError name the file that the user asked for, perhaps only if it names a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None or not str(error.filename).startswith(only_within or ""):
            raise
        raise OSError(error.errno, error.strerror, path) from None


class Staging:
    """A locked temporary file or folder. It is removed unless it is moved into place."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor
        self.discard = weakref.finalize(self, _give_up, path, descriptor, os.getpid())

    def move_to(self, destination: str) -> None:
        os.replace(self.path, destination)
        self.discard()


def create_staging(destination: str, *, folder: bool = False, mode: int = 0o777) -> Staging:
    """Make a temporary file or folder for `destination`, and clear those that killed writers left."""
    parent, name = os.path.split(destination)
    stem = os.fsdecode(os.fsencode(name)[:_LONGEST_STEM].decode(errors="ignore").encode())
    claimed = None
    for slot in itertools.count():
        path = os.path.join(parent, f".{stem}.{slot}.partial")
        found = _sweep(path)
        if claimed is None:
            claimed = _create(path, folder, mode)
        elif not found and slot >= _SLOTS_ALWAYS_SWEPT:
            break
    assert claimed is not None
    return claimed


def inherit_access(file: str | int, old: os.stat_result) -> None:
    """Give a file the owner, group and mode of the one it replaces, as far as that is allowed."""
    for owner in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.chown(file, *owner)
    with suppress(PermissionError):
        os.chmod(file, stat.S_IMODE(old.st_mode) & 0o777)


def sync_folder(path: str) -> None:
    """Make renames in a folder durable, where the file system can."""
    try:
        descriptor = os.open(path or ".", os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _create(path: str, folder: bool, mode: int) -> Staging | None:
    made = False
    try:
        if folder:
            os.mkdir(path, mode)
            made = True
        descriptor = os.open(path, os.O_RDONLY if folder else os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    except OSError as error:
        # The slot is taken, or another writer swept the new folder before it could be locked.
        if isinstance(error, FileExistsError) or (made and isinstance(error, FileNotFoundError)):
            return None
        raise
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # Without locks nobody sweeps, which is safe.
    except BaseException:
        _give_up(path, descriptor, os.getpid())
        raise
    if _still_at(path, descriptor):
        return Staging(path, descriptor)
    os.close(descriptor)  # Another writer swept it before the lock was taken.
    return None


def _sweep(path: str) -> bool:
    """Remove `path` unless a live writer holds it, and tell whether it was there."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return os.path.lexists(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
    else:
        _give_up(path, descriptor, os.getpid())
    return True


def _still_at(path: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.lstat(path), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _give_up(path: str, descriptor: int, owner: int) -> None:
    with suppress(OSError):
        if os.getpid() == owner and _still_at(path, descriptor):
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                import shutil

                for _ in range(2):  # A worker that is still running may add a file meanwhile.
                    with suppress(OSError):
                        shutil.rmtree(path, ignore_errors=True)
            else:
                os.unlink(path)
    with suppress(OSError):
        os.close(descriptor)
