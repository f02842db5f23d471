"""A head's list of shards, and the checks that tie each shard to it."""

import os
import re
from typing import Any, NamedTuple

from apr.constants import MAX_SHARDS, Flags
from apr.container.header_block import Front, parse_front, read_raw_front
from apr.container.records import digest_of
from apr.errors import ChecksumError, FormatError, check_limit
from apr.storage.base import Storage
from apr.tensors.names import check_path

SHARD_MARK = "apr_shard"  # a key of a shard's metadata, which tells it from a model under any name
SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.[^.]*|)")


class ShardLink(NamedTuple):
    """How a head names one shard. `front` is the BLAKE3 of the shard's front, in hex."""

    name: str
    size: int
    front: str


def shard_name(head_name: str, number: int, count: int, mark: str = "") -> str:
    stem, suffix = os.path.splitext(head_name)
    return f"{stem}-{number:05}-of-{count:05}{mark}{suffix}"


def parse_links(listed: Any) -> list[ShardLink]:
    if not isinstance(listed, list):
        raise FormatError("its list of shards is not a list")
    check_limit("the number of shards", len(listed), MAX_SHARDS)
    links = []
    for item in listed:
        fields = [item.get(key) for key in ShardLink._fields] if isinstance(item, dict) else []
        if list(map(type, fields)) != [str, int, str]:
            raise FormatError(f"a shard must be listed with its name, size and front, found {item!r:.80}")
        link = ShardLink._make(fields)
        check_path(link.name)
        if "/" in link.name:
            raise FormatError(f"the shard {link.name!r} is not in the head's folder")
        links.append(link)
    if len({link.name for link in links}) < len(links):
        raise FormatError("it lists one shard twice")
    return links


def open_shard_file(head: Storage, link: ShardLink) -> Storage:
    try:
        return head.sibling(link.name)
    except FileNotFoundError:
        raise FormatError(f"its shard {link.name!r} is missing; it belongs in the same folder") from None


def read_shard_front(storage: Storage, link: ShardLink, head: Front) -> Front:
    """The front of a shard, once it is known to be the one that the head lists."""
    wrong = "it is not the shard that the head lists (swapped, stale or incomplete)"
    if storage.size != link.size:
        raise ChecksumError(f"{wrong}: expected {link.size:,} bytes, found {storage.size:,}")
    header, raw = read_raw_front(storage)
    if digest_of(raw).hex() != link.front.lower():
        raise ChecksumError(f"{wrong}: its front has another digest")
    if header.flags & Flags.SIGNED:
        raise FormatError("a shard must not be signed; only its head is")
    front = parse_front(header, raw, None, storage.size)
    if not front.digests:
        raise FormatError("a shard must have digests")
    if "shards" in front.metadata or any(placed.entry.file is not None for placed in front.entries):
        raise FormatError("a shard must have no shards or attached files of its own")
    if bool(front.key_block) != bool(head.key_block) or (front.key_block and not front.key_block.of_shard):
        raise FormatError("a shard must be encrypted with its head's key, and only if the head is encrypted")
    return front


def refuse_lone_shard(front: Front, name: str) -> None:
    """A shard alone would load as a model that silently lacks most of its tensors."""
    match = SHARD_NAME.fullmatch(os.path.basename(name))
    could_be = front.digests and not front.signature and "shards" not in front.metadata
    if match and could_be:
        head = os.path.join(os.path.dirname(name), match["stem"] + match["suffix"])
        raise FormatError(f"it is shard {int(match['number'])} of {int(match['count'])}; open {head}")
    if (could_be and SHARD_MARK in front.metadata) or (front.key_block and front.key_block.of_shard):
        raise FormatError("it is one shard of a model; open the head, whose name lacks '-00001-of-...'")
