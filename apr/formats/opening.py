"""The open stage: a path, a folder, a URL or a file object becomes a source."""

import os
import re
from dataclasses import replace
from typing import IO

from apr.errors import located
from apr.formats.detect import opener_of
from apr.storage.base import Storage
from apr.storage.local import LocalFile
from apr.storage.watch import watching
from apr.tensors.options import Access, Path
from apr.tensors.source import Source

Origin = Path | IO[bytes] | Storage


@watching()
def open_source(origin: Origin, access: Access) -> Source:
    """A path, a folder, `hf://owner/name`, a URL or a file object as a source."""
    if isinstance(origin, str | os.PathLike):
        path, name, notes = os.fsdecode(origin), None, list[str]()
        if path.startswith("hf://") and not path.startswith("hf://buckets/"):  # A bucket is a URL to fsspec.
            from apr.formats.huggingface.hub import fetch

            with located(path):
                # Only an .apr file can be signed or encrypted: refuse others before the download.
                is_apr = path.rstrip("/").endswith(".apr")
                access.keys.check_protection(signed=is_apr, encrypted=is_apr)
                path, name, notes = fetch(path)
        if os.path.isdir(path):
            from apr.formats.huggingface.folder import open_folder

            with located(os.fsdecode(origin)):
                return _with_access_applied(open_folder(path, access, name).noting(*notes), access)
        origin = path
    storage = open_storage(origin, access)
    try:
        with located(storage.name):
            return _with_access_applied(opener_of(storage, access)(storage, access), access)
    except BaseException:
        storage.close()
        raise


def open_storage(origin: Origin, access: Access) -> Storage:
    if isinstance(origin, Storage):
        return origin
    if isinstance(origin, str) and not re.match(r"([a-zA-Z][\w+]+::)*[a-zA-Z][\w+]+://", origin):
        return LocalFile(origin, mmap=access.mmap)
    if isinstance(origin, str):
        from apr.storage.http import HttpFile
        from apr.storage.remote import FsspecFile

        remote = HttpFile if origin.startswith(("http://", "https://")) else FsspecFile
        return remote(origin, access.storage_options)
    from apr.storage.file_object import FileObject

    if isinstance(origin, os.PathLike) or not (hasattr(origin, "read") and hasattr(origin, "seek")):
        hint = (
            "; load_from_bytes and inspect_bytes take bytes" if isinstance(origin, bytes | bytearray) else ""
        )
        raise TypeError(f"expected a path, a URL or a binary file object, not {type(origin).__name__}{hint}")
    return FileObject(origin)


def _with_access_applied(source: Source, access: Access) -> Source:
    access.keys.check_protection(signed=source.envelope.trusted, encrypted=source.envelope.encrypted)
    return replace(source, max_size=access.max_size)
