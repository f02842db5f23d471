"""Putting finished shards and their head in place, so that a whole model is there at every moment.

The old model's shards may have the names that the new ones need. So the new ones first go under passing
names, and one rename of the head switches models. They are then linked under their proper names, which
nothing refers to any more, and a second head names those.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from apr.container.edit import rewrite
from apr.container.header_block import Sealing
from apr.container.shards.cleanup import clear, listed_shards
from apr.container.shards.links import ShardLink, shard_name
from apr.container.streamed import open_head
from apr.container.writing import StreamedFile
from apr.storage.local import LocalFile
from apr.storage.sinks import AtomicFile
from apr.storage.staging import inherit_access, naming, sync_folder
from apr.tensors.job import Job
from apr.tensors.options import Access


def publish(
    path: str,
    staged: Sequence[tuple[str, int, str]],
    head: Callable[[Sequence[ShardLink]], StreamedFile],
    sealing: Sealing,
    job: Job,
    *,
    sync: bool,
) -> int:
    """Move in the `staged` shards (path, size, front), write their `head`, and return the model's size."""
    folder, name = os.path.split(os.path.realpath(path))

    def links(mark: str) -> list[ShardLink]:
        return [
            ShardLink(shard_name(name, number, len(staged), mark), size, front)
            for number, (_, size, front) in enumerate(staged, 1)
        ]

    def places(shards: Iterable[ShardLink]) -> list[str]:
        return [os.path.join(folder, link.name) for link in shards]

    proper, old = links(""), listed_shards(path) or set()
    crowded = any(map(os.path.lexists, places(proper)))
    first = links(f".{os.urandom(4).hex()}") if crowded else proper
    old_head = os.stat(path) if os.path.isfile(path) else None
    try:
        with naming(path):
            for (staged_path, _, _), place in zip(staged, places(first), strict=True):
                if old_head:
                    inherit_access(staged_path, old_head)
                os.replace(staged_path, place)
            if sync:
                sync_folder(folder)
        with AtomicFile(path, sync=sync) as sink:
            head_size = head(first).write(sink, job).size
        if crowded:
            with naming(path):
                for passing, place in zip(places(first), places(proper), strict=True):
                    _link(passing, place, sync=sync)
                if sync:
                    sync_folder(folder)
            head_size = _relist(path, proper, sealing, job, sync=sync)
    finally:
        clear(path, old | {link.name for link in first})
    return head_size + sum(link.size for link in proper)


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


def _relist(path: str, links: Sequence[ShardLink], sealing: Sealing, job: Job, *, sync: bool) -> int:
    with closing(LocalFile(path, mmap=False)) as storage, AtomicFile(path, sync=sync) as sink:
        front, file = open_head(storage, Access())
        if sealing.signer and front.signature:
            front.signature.check(front.raw, [sealing.signer.public_key])
        metadata = front.metadata | {"shards": [link._asdict() for link in links]}
        return rewrite(front, replace(file, key=sealing.key), metadata, sealing.signer, sink, job)
