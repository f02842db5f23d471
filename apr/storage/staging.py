"""Temporary files and folders beside a destination, which the next run removes if this one is killed.

Each takes a numbered slot, `.NAME.0.partial` and so on, so finding them needs no listing of a large folder.
A writer keeps its own locked, so one that nobody has locked is stale.
"""

import itertools
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from apr.storage import system
from apr.storage.locks import FOLDER_LOCK, LOCK_SUFFIX, Lock, acquire, hidden_path

_SLOTS_ALWAYS_CHECKED = 4
_CONTENTS = "files"  # the subfolder of a staging folder that is written into
_NEW_FILE = os.O_CREAT | os.O_EXCL


@contextmanager
def errors_naming(path: str, *, only_within: str | None = None) -> Iterator[None]:
    """Make an OSError name `path`. With `only_within`, change only errors about files in that folder."""
    try:
        yield
    except OSError as error:
        if error.errno is None or not str(error.filename).startswith(only_within or ""):
            raise
        raise OSError(error.errno, system.reason_for(error), path) from None


class Staging:
    """A locked temporary file or folder at `path`. `discard` removes it, unless it has been moved."""

    def __init__(self, slot: str, lock: Lock, *, folder: bool) -> None:
        self.path = os.path.join(slot, _CONTENTS) if folder else slot
        self.descriptor = lock.descriptor
        self.discard = weakref.finalize(self, _remove, lock, folder)


def create_staging(destination: str, *, folder: bool = False, mode: int = 0o777) -> Staging:
    """Make a temporary file or folder for `destination`, and remove those that killed writers left."""
    staging = None
    for number in itertools.count():
        slot = hidden_path(destination, f"{number}.partial")
        found = _remove_if_stale(slot)
        if staging is None:
            staging = _create(slot, folder, mode)
        elif not found and number >= _SLOTS_ALWAYS_CHECKED:
            break
    assert staging is not None
    return staging


def is_temporary(name: str) -> bool:
    """Return whether this names a staging file or folder, a lock file, or a file that Windows set aside."""
    return name.startswith(".") and name.endswith((".partial", f".{LOCK_SUFFIX}", ".apr-old"))


def _create(slot: str, folder: bool, mode: int) -> Staging | None:
    """Return None if the slot is taken, or if another writer removed it as stale before it was locked."""
    made = False
    try:
        if folder:
            system.make_folder(slot, mode)
            made = True
        lock = acquire(_lock_path(slot, folder), create=_NEW_FILE, mode=0o666 if folder else mode)
    except BaseException as error:
        removed = made and isinstance(error, FileNotFoundError | NotADirectoryError)
        if removed or isinstance(error, FileExistsError):
            return None
        if made:
            with suppress(OSError):
                os.rmdir(slot)
        raise
    if lock is None:
        return None
    staging = Staging(slot, lock, folder=folder)
    if folder:
        try:
            system.make_folder(staging.path, mode)
        except BaseException:
            staging.discard()
            raise
    return staging


def _lock_path(slot: str, folder: bool) -> str:
    """Return the file to lock for a slot. A staged file is its own lock file."""
    return os.path.join(slot, FOLDER_LOCK) if folder else slot


def _remove_if_stale(slot: str) -> bool:
    """Remove what is in a slot unless a live writer has it locked. Return whether anything was there."""
    try:
        folder = stat.S_ISDIR(os.lstat(slot).st_mode)
    except OSError:
        return False
    with suppress(OSError):
        lock = acquire(_lock_path(slot, folder), create=os.O_CREAT if folder else 0)
        if lock and lock.enforced:
            _remove(lock, folder)
        elif lock:  # Without locks, a live writer cannot be told from a killed one.
            lock.close()
    return True


def _remove(lock: Lock, folder: bool) -> None:
    """Remove a staging file or folder. The lock goes last."""
    with suppress(OSError):
        if folder and lock.owns_path():
            _empty(os.path.dirname(lock.path))
    lock.release(remove_folder=folder)


def _empty(slot: str) -> None:
    import shutil

    for _ in range(2):  # A worker that is still running may add a file meanwhile.
        for entry in list(os.scandir(slot)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != FOLDER_LOCK:
                os.unlink(entry)
