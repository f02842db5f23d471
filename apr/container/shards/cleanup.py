"""Removing the shards of a model that has been replaced."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from apr.constants import HEADER_SIZE
from apr.container.header_block import read_raw_header_block
from apr.container.shards.links import parse_links
from apr.errors import AprError
from apr.metadata.values import unpack_map
from apr.storage.local import LocalFile
from apr.tensors.shards import ShardName


def listed_shards(path: str) -> set[str] | None:
    """The shards that the file at `path` names, or None if that cannot be told."""
    try:
        with closing(LocalFile(path, mmap=False)) as storage:
            header, header_block = read_raw_header_block(storage)
        metadata = header_block[HEADER_SIZE : HEADER_SIZE + header.metadata_size]
        return {link.name for link in parse_links(unpack_map(metadata).get("shards", []))}
    except FileNotFoundError:
        return set()
    except (AprError, OSError):
        return None


@contextmanager
def folder_lock(path: str) -> Iterator[None]:
    """Keep other writers from moving or removing shards in the folder of `path`, where it can be locked."""
    descriptor = -1
    try:
        with suppress(OSError):
            descriptor = os.open(os.path.dirname(os.path.realpath(path)), os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):
            os.close(descriptor)


def clear(path: str, known: Iterable[str]) -> None:
    """Remove this model's shards that its head does not list: `known` and temporary ones."""
    listed, known = listed_shards(path), set(known)
    if listed is None:
        return
    folder, name = os.path.split(os.path.realpath(path))
    with suppress(OSError):
        for found in set(os.listdir(folder)) - listed:
            final = re.sub(r"\.[0-9a-f]{8}(?=(\.[^.]*)?$)", "", found)
            shard = ShardName.parse(final)
            if shard and shard.model == name and (final != found or found in known):
                os.unlink(os.path.join(folder, found))


@contextmanager
def replacing(path: str) -> Iterator[None]:
    """Around the write of a single file, which may take the place of a sharded model."""
    old = listed_shards(path)
    yield
    if old:
        with folder_lock(path):
            clear(path, old)
