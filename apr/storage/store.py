"""A folder at a URL that apr writes to, and the single steps of a write."""

import errno
import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from apr.errors import UsageError
from apr.storage.locks import hidden_path
from apr.storage.remote_folder import RemoteFolder
from apr.storage.urls import Url, is_on_hub

# Here an object appears only once its upload is complete, and a name needs no folder.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss"}


class Store(RemoteFolder):
    """Refuses at once a URL that cannot be a destination. It makes no request until it is used."""

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        if is_on_hub(url.text):
            raise UsageError(
                f"{url.text}: apr does not commit to the Hub; write a folder, then 'hf upload' it"
            )
        if url.is_http or url.is_chain:
            kind = "over HTTP" if url.is_http else "through a chain of protocols"
            raise UsageError(f"{url}: apr cannot write {kind}; name the store itself, as in s3://BUCKET/NAME")
        with url.errors("written"):
            self._system, self._root = url.file_system()
        if url.query and "?" in self._root:
            raise UsageError(f"{url}: the URL's query would become a part of the name; leave it out")
        self.is_object_store = url.protocol in _OBJECT_STORES

    def check_reachable(self) -> None:
        """Raise unless the folder can be listed, or is yet to be made in a bucket that exists."""
        if not self.entries() and self.is_object_store:
            bucket = self._root.partition("/")[0]
            with self.url.errors("listed"):
                exists = self._system.exists(bucket)
            if not exists:
                raise FileNotFoundError(errno.ENOENT, f"there is no bucket {bucket!r}", self.name)

    def check_writable(self) -> None:
        """Write a small hidden object and remove it, since nothing else proves that both are allowed."""
        probe = hidden_name("apr", "partial")
        with self.url.errors("written"):
            self._make_parent(probe)
            self._system.pipe_file(self._place(probe), b"apr")
        with self.url.errors("written unless apr may also delete there"):
            self._system.rm_file(self._place(probe))

    def refresh(self) -> None:
        self._listings.clear()

    def put(self, local: str, path: str, on_bytes: Callable[[int], None], *, only_if_new: bool) -> None:
        """Upload a file. `on_bytes` gets the bytes sent so far, and can raise to give up.

        `only_if_new` has S3 itself refuse a name that is taken by then.
        """
        from fsspec.callbacks import Callback

        def send(**options: Any) -> None:
            callback = Callback(hooks={"progress": lambda _, sent: on_bytes(sent)})
            self._system.put_file(local, self._place(path), callback=callback, **options)

        with self.url.errors("written"):
            self._make_parent(path)
            if only_if_new and self.url.protocol in ("s3", "s3a"):
                try:
                    return send(mode="create")
                except OSError as error:
                    if error.errno != errno.ENOSYS:  # Some compatible servers lack conditional writes.
                        raise
            return send()

    def get(self, path: str, local: str) -> None:
        with (self.url / path).errors("fetched"):
            self._system.get_file(self._place(path), local)

    def move(self, path: str, new: str) -> None:
        from fsspec import AbstractFileSystem

        system, places = self._system, (self._place(path), self._place(new))
        with self.url.errors("written"):
            if self.is_object_store or type(system).mv is AbstractFileSystem.mv:
                # That is what `mv` does there, except that it takes a name with [ or * for a pattern.
                system.cp_file(*places)
                system.rm_file(places[0])
            else:
                system.mv(*places)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError), (self.url / path).errors("removed"):
            self._system.rm_file(self._place(path))

    def _make_parent(self, path: str) -> None:
        if not self.is_object_store:  # There it would make a mistyped bucket.
            self._system.makedirs(posixpath.dirname(self._place(path)), exist_ok=True)

    def _place(self, path: str) -> str:
        return posixpath.join(self._root, path)


def hidden_name(path: str, suffix: str) -> str:
    """Return a new hidden name beside a path."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, hidden_path(name, f"{os.urandom(4).hex()}.{suffix}"))
