"""The open stage turns a path, a folder, a URL or a file object into a source."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import IO

from apr.errors import located
from apr.formats.detect import opener_of
from apr.storage.base import Storage
from apr.storage.folders import Folder, LocalFolder
from apr.storage.local import LocalFile
from apr.storage.paths import with_slashes
from apr.storage.urls import Url, is_on_hub, is_url, path_or_url
from apr.storage.watch import watching
from apr.tensors.options import Access, Path
from apr.tensors.source import Source

Origin = Path | IO[bytes] | Storage


@watching()
def open_source(origin: Origin, access: Access) -> Source:
    """Open a path, a folder, `hf://owner/name`, a URL or a file object as a source."""
    if isinstance(origin, str | os.PathLike):
        origin = path_or_url(origin)
        if is_on_hub(origin):
            return _open_from_hub(origin, access)
        if os.path.isdir(origin):
            return _open_folder(LocalFolder(origin), access)
        if is_url(origin):
            return _open_url(Url(origin, access.storage_options), access)
    return _open_file(open_storage(origin, access), access)


def _open_url(url: Url, access: Access) -> Source:
    from apr.storage.remote_folder import RemoteFolder, open_url

    if not url.names_a_folder:
        with suppress(IsADirectoryError):
            return _open_file(open_url(url), access)
    folder = RemoteFolder(url)
    folder.require_listing()
    return _open_folder(folder, access)


def _open_from_hub(address: str, access: Access) -> Source:
    """Fetch and open a model. Messages name it by the typed address, not by its path in the cache."""
    from apr.formats.huggingface.folder import open_folder
    from apr.formats.huggingface.hub import fetch
    from apr.storage.partly_cached import PartlyCached

    def as_typed(name: str) -> str:
        return with_slashes(name.replace(path, address.rstrip("/"))) if path in name else name

    with located(address):
        # Only an .apr file can be signed or encrypted: refuse others before the download.
        if not address.rstrip("/").endswith(".apr"):
            access.keys.check_unprotected()
        path, model_name, notes, remote = fetch(address, headers_only=access.headers_only)
        if not os.path.isdir(path):
            if remote:
                return _open_file(PartlyCached(path, as_typed(path), remote), access)
            file = LocalFile(path, mmap=access.mmap)
            file.rename(as_typed(path))
            return _open_file(file, access)
        try:
            source = _with_access_applied(open_folder(LocalFolder(path, remote), access, model_name), access)
        except OSError as error:
            error.filename = error.filename and as_typed(error.filename)
            raise
    for storage in source.storages:
        if isinstance(storage, LocalFile):
            storage.rename(as_typed(storage.name))
    # What else the cache holds is a matter of chance, so no output may depend on it.
    return replace(source, name=address, folder=None).noting(*notes)


def _open_folder(folder: Folder, access: Access) -> Source:
    from apr.formats.huggingface.folder import open_folder

    with located(folder.name):
        return _with_access_applied(open_folder(folder, access), access)


def _open_file(storage: Storage, access: Access) -> Source:
    try:
        with located(storage.name):
            return _with_access_applied(opener_of(storage, access)(storage, access), access)
    except BaseException:
        storage.close()
        raise


def open_storage(origin: Origin, access: Access) -> Storage:
    if isinstance(origin, Storage):
        return origin
    if isinstance(origin, str) and not is_url(origin):
        return LocalFile(origin, mmap=access.mmap)
    if isinstance(origin, str):
        from apr.storage.remote_folder import open_url

        return open_url(Url(origin, access.storage_options))
    from apr.storage.file_object import FileObject

    if isinstance(origin, os.PathLike) or not (hasattr(origin, "read") and hasattr(origin, "seek")):
        is_bytes = isinstance(origin, bytes | bytearray)
        hint = "; load_from_bytes and inspect_bytes take bytes" if is_bytes else ""
        raise TypeError(f"expected a path, a URL or a binary file object, not {type(origin).__name__}{hint}")
    return FileObject(origin)


def _with_access_applied(source: Source, access: Access) -> Source:
    access.keys.check_protection(signed=source.envelope.trusted, encrypted=source.envelope.encrypted)
    return replace(source, max_size=access.max_size)
