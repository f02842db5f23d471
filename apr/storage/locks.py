"""Advisory locks. Each is taken on a file that is open for writing, which is all that NFS will lock."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

LOCK_SUFFIX = "apr-lock"
_LONGEST_STEM = 200  # of the 255 bytes that a name may have


def hidden_name(name: str, suffix: str) -> str:
    stem = os.fsdecode(os.fsencode(name)[:_LONGEST_STEM].decode(errors="ignore").encode())
    return f".{stem}.{suffix}"


def is_at(path: str, descriptor: int) -> bool:
    """Whether `path` still names the open file."""
    try:
        return os.path.samestat(os.lstat(path), os.fstat(descriptor))
    except (FileNotFoundError, NotADirectoryError):
        return False


def _lock_path(model: str) -> str:
    folder, name = os.path.split(model)
    return os.path.join(folder, hidden_name(name, LOCK_SUFFIX))


@contextmanager
def commit_lock(model: str) -> Iterator[None]:
    """Keep other writers of the model at this path waiting, where the file system has locks.

    The lock file exists only while it is held, or after its holder was killed.
    """
    path, descriptor, locked = _lock_path(model), -1, False
    try:
        with suppress(OSError):
            while not locked:
                stale, descriptor = descriptor, -1
                if stale >= 0:
                    os.close(stale)
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                locked = is_at(path, descriptor)  # The last holder removes the file that we waited on.
        yield
    finally:
        if descriptor >= 0:
            try:
                with suppress(OSError):
                    if locked or (try_lock(descriptor) and is_at(path, descriptor)):
                        os.unlink(path)
            finally:
                with suppress(OSError):
                    os.close(descriptor)


def try_lock(descriptor: int) -> bool:
    """False if another holds the lock. Where the file system has no locks, nobody does."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def wait_for_commit(model: str) -> None:
    """For a reader: if a writer is moving this model's files into place, return when it has finished."""
    with suppress(OSError):
        descriptor = os.open(_lock_path(model), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        finally:
            os.close(descriptor)
