"""Putting finished shards and their head in place, so that a whole model is there at every moment.

The old model's shards may have the names that the new ones need. So the new ones first go under temporary
names, and one rename of the head switches models. They are then linked under their final names, which
nothing refers to any more, and a second head names those.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from apr.container.edit import rewrite
from apr.container.header_block import FileSettings
from apr.container.shards.cleanup import clear, listed_shards
from apr.container.shards.links import ShardLink, temporary_name
from apr.container.streamed import open_head
from apr.container.writing import StreamedFile
from apr.storage.local import LocalFile
from apr.storage.sinks import AtomicFile
from apr.storage.staging import errors_naming, inherit_access, sync_folder
from apr.tensors.job import Job
from apr.tensors.options import Access
from apr.tensors.shards import shard_name


def commit_shards(
    path: str,
    staged: Sequence[tuple[str, int, str]],
    head: Callable[[Sequence[ShardLink]], StreamedFile],
    settings: FileSettings,
    job: Job,
    *,
    sync: bool,
) -> int:
    """Move in the `staged` shards (path, size, digest), write their `head`, and return the model's size."""
    folder, name = os.path.split(os.path.realpath(path))

    def places(shards: Iterable[ShardLink]) -> list[str]:
        return [os.path.join(folder, link.name) for link in shards]

    final = [ShardLink(shard_name(name, n, len(staged)), *shard[1:]) for n, shard in enumerate(staged, 1)]
    old, tag = listed_shards(path) or set(), os.urandom(4).hex()
    names_taken = any(map(os.path.lexists, places(final)))
    first = [link._replace(name=temporary_name(link.name, tag)) for link in final] if names_taken else final
    old_head = os.stat(path) if os.path.isfile(path) else None
    try:
        with errors_naming(path):
            for (staged_path, _, _), place in zip(staged, places(first), strict=True):
                if old_head:
                    inherit_access(staged_path, old_head)
                os.replace(staged_path, place)
            if sync:
                sync_folder(folder)
        with AtomicFile(path, sync=sync) as sink:
            head_size = head(first).write(sink, job).size
        if names_taken:
            with errors_naming(path):
                for temporary, place in zip(places(first), places(final), strict=True):
                    _link(temporary, place, sync=sync)
                if sync:
                    sync_folder(folder)
            head_size = _relist(path, final, settings, job, sync=sync)
    finally:
        clear(path, old | {link.name for link in first})
    return head_size + sum(link.size for link in final)


def _link(existing: str, place: str, *, sync: bool) -> None:
    with suppress(FileNotFoundError):
        os.unlink(place)
    try:
        os.link(existing, place)
    except OSError:  # Not every file system has hard links.
        shutil.copy(existing, place)
        if sync:
            with open(place, "rb") as copy:
                os.fsync(copy.fileno())


def _relist(path: str, links: Sequence[ShardLink], settings: FileSettings, job: Job, *, sync: bool) -> int:
    with closing(LocalFile(path, mmap=False)) as storage, AtomicFile(path, sync=sync) as sink:
        header_block, file = open_head(storage, Access())
        if settings.signer and header_block.signature:
            header_block.signature.check(header_block.raw, [settings.signer.public_key])
        metadata = header_block.metadata | {"shards": [link._asdict() for link in links]}
        return rewrite(header_block, replace(file, key=settings.key), metadata, settings.signer, sink, job)
