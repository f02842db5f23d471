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
        path, name = os.fsdecode(origin), None
        if path.startswith("hf://"):
            from apr.formats.huggingface.hub import fetch

            with located(path):
                access.keys.check_protection(signed=path.endswith(".apr"), encrypted=path.endswith(".apr"))
                path, name = fetch(path)
        if os.path.isdir(path):
            from apr.formats.huggingface.folder import open_folder

            with located(os.fsdecode(origin)):
                return _admitted(open_folder(path, access, name), access)
        origin = path
    storage = open_storage(origin, access)
    try:
        with located(storage.name):
            return _admitted(opener_of(storage, access)(storage, access), access)
    except BaseException:
        storage.close()
        raise


def open_storage(origin: Origin, access: Access) -> Storage:
    if isinstance(origin, Storage):
        return origin
    if isinstance(origin, str) and not re.match(r"([a-zA-Z][\w+]+::)*[a-zA-Z][\w+]+://", origin):
        return LocalFile(origin, mmap=access.mmap)
    from apr.storage.remote import FileObject, Url

    if isinstance(origin, str):
        return Url(origin, access.storage_options)
    if isinstance(origin, os.PathLike) or not (hasattr(origin, "read") and hasattr(origin, "seek")):
        hint = (
            "; load_from_bytes and inspect_bytes take bytes" if isinstance(origin, bytes | bytearray) else ""
        )
        raise TypeError(f"expected a path, a URL or a binary file object, not {type(origin).__name__}{hint}")
    return FileObject(origin)


def _admitted(source: Source, access: Access) -> Source:
    access.keys.check_protection(signed=source.envelope.trusted, encrypted=source.envelope.encrypted)
    return replace(source, max_size=access.max_size)
