"""Writing to a URL: the files are finished in a local folder, and then uploaded.

An object store cannot write at an offset, lock or rename. So the writers, the work folders and resuming stay
local, and only `upload` knows how to replace the files at a URL so that a failure leaves the old ones.
"""

import errno
import hashlib
import os
import shutil
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

from apr.storage import system
from apr.storage.locks import Lock, acquire_folder
from apr.storage.paths import inside
from apr.storage.store import Store, hidden_name
from apr.storage.urls import Url

_SECONDS_BETWEEN_REPORTS = 0.1


class UploadFolder:
    """The local folder that stands for a URL. It is the same on each run, so that a job can resume.

    Only its owner can read it, unless it is `shared` with a cluster's workers.
    """

    def __init__(self, url: Url, *, shared: bool, dry_run: bool) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(os.path.join("~", ".cache"))
        root = os.environ.get("APR_UPLOAD_DIR") or os.path.join(cache, "apr", "uploads")
        # A dry run must disturb neither a running job nor what a stopped one left.
        key = os.urandom(16) if dry_run else os.fsencode(str(url).rstrip("/"))
        self._slot = os.path.join(os.path.abspath(root), hashlib.sha256(key).hexdigest()[:16])
        self.path = os.path.join(self._slot, "files")
        self._name, self._shared = str(url), shared

    def open(self) -> None:
        try:
            os.makedirs(os.path.dirname(self._slot), exist_ok=True)
            lock = acquire_folder(self._slot, 0o777 if self._shared else 0o700)
        except OSError as error:
            advice = f"{self._name} is written here first, so set APR_UPLOAD_DIR to another folder"
            raise OSError(error.errno, f"{system.reason_for(error)}; {advice}", error.filename) from None
        if lock is None:
            raise OSError(errno.EBUSY, "another job on this machine is writing it; wait for that", self._name)
        self.close = weakref.finalize(self, _close, self.path, lock)
        if not self._shared:  # A job on a cluster may have left the folder.
            system.make_private(self._slot)
        os.makedirs(self.path, exist_ok=True)

    def clear(self, *, keep: Collection[str] = ()) -> None:
        clear_folder(self.path, keep=keep)


def _close(path: str, lock: Lock) -> None:
    """Unlock an upload's folder, and remove it if it is empty."""
    with suppress(OSError):
        if lock.owns_path():
            os.rmdir(path)
    lock.release(remove_folder=True)


def clear_folder(path: str, *, keep: Collection[str] = ()) -> None:
    for entry in list(os.scandir(path)):
        if entry.name not in keep:
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else system.remove)(entry.path)


def upload(
    store: Store, folder: str, new: Sequence[str], old: Sequence[str], progress: Callable[[int, int], object]
) -> None:
    """Upload the paths `new` from a local folder, in place of the store's paths `old`.

    In both lists, the file by which a reader finds the others comes last. `old` must have every path that may
    be replaced: if another is taken meanwhile, that is a FileExistsError, and it stays.
    """
    transfer = _Transfer(store, folder, new, old)
    # On its own thread, no step is cut in two by Ctrl-C, and so each can be undone.
    with ThreadPoolExecutor(1, "apr") as thread:
        try:
            running = thread.submit(transfer.run)
            while wait([running], _SECONDS_BETWEEN_REPORTS).not_done:
                progress(transfer.sent, transfer.total)
        finally:
            transfer.stopped.set()
    running.result()
    progress(transfer.total, transfer.total)


class _Transfer:
    """The steps of one upload, and how to undo each."""

    def __init__(self, store: Store, folder: str, new: Sequence[str], old: Sequence[str]) -> None:
        self._store, self._folder, self._new, self._old = store, folder, new, old
        self._sizes = {path: os.path.getsize(inside(folder, path)) for path in new}
        self.sent, self.total = 0, sum(self._sizes.values())
        self.stopped = threading.Event()
        self._undo: list[Callable[[], None]] = []
        self._aside: dict[str, str] = {}  # the hidden name of each old file that has one

    def run(self) -> None:
        try:
            if self._store.is_object_store and (len(self._new) == 1 or not self._old):
                self._put_in_place()
            else:
                self._put_and_switch()
        except BaseException as error:
            self._roll_back(error)
            raise
        for path in reversed(self._old):
            if path in self._aside or path not in self._sizes:
                self._store.remove(self._aside.get(path, path))

    def _put_in_place(self) -> None:
        """Upload each file under its own name. No old model is there to mix with, or one step replaces it."""
        for path in self._new:
            self._check_free([path])
            try:
                self._put(path, path, only_if_new=path not in self._old)
            except OSError:
                self._check_free([path])  # Servers differ in how they say that the name is taken.
                raise
            self._undo.append(partial(self._store.remove, path))

    def _put_and_switch(self) -> None:
        """Upload under hidden names, and then rename. Old files go first, so no reader meets a mix."""
        store, hidden = self._store, {path: hidden_name(path, "partial") for path in self._new}
        for path in self._new:
            self._undo.append(partial(store.remove, hidden[path]))
            self._put(path, hidden[path])
        self._check_free(self._new)
        if len(self._new) == 1:
            store.move(hidden[self._new[0]], self._new[0])
            return
        for path in reversed(self._old):
            self._go_on()
            self._aside[path] = hidden_name(path, "apr-old")
            self._undo.append(partial(self._restore, path))
            store.move(path, self._aside[path])
        for path in self._new:
            self._go_on()
            self._undo.append(partial(store.remove, path))
            store.move(hidden[path], path)

    def _put(self, path: str, name: str, *, only_if_new: bool = False) -> None:
        before = self.sent

        def on_bytes(count: int) -> None:
            self.sent = before + count
            if count < self._sizes[path]:  # A file that is whole has to be noted, so that it can be removed.
                self._go_on()

        self._go_on()
        self._store.put(inside(self._folder, path), name, on_bytes, only_if_new=only_if_new)
        self.sent = before + self._sizes[path]

    def _go_on(self) -> None:
        if self.stopped.is_set():
            raise CancelledError

    def _check_free(self, paths: Collection[str]) -> None:
        self._store.refresh()
        for path in paths:
            if path not in self._old and self._store.has_file(path):
                message = "it appeared while the model was being written, so it stays"
                raise FileExistsError(errno.EEXIST, message, str(self._store.url / path))

    def _restore(self, path: str) -> None:
        self._store.refresh()
        if self._store.has_file(path):  # Moving it aside failed, perhaps after the copy.
            self._store.remove(self._aside[path])
        else:
            self._store.move(self._aside[path], path)
        del self._aside[path]

    def _roll_back(self, error: BaseException) -> None:
        """Undo the steps, the last first. Going on past one that fails could mix two models."""
        try:
            while self._undo:
                self._undo.pop()()
        except OSError:
            if self._aside and isinstance(error, OSError):
                error.strerror = f"{error.strerror}; old files are there as .NAME.*.apr-old, so rename them"
