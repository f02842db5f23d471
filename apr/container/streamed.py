"""A streamed file, with its shards, as a source."""

from dataclasses import replace
from functools import partial

from apr.container.chunks import ChunkedData, ChunkFile
from apr.container.header_block import Front, read_front
from apr.container.shards.links import open_shard_file, parse_links, read_shard_front, refuse_lone_shard
from apr.container.verification import audit
from apr.errors import FormatError, located
from apr.metadata.core import Metadata
from apr.storage.base import Storage
from apr.tensors.data import Data
from apr.tensors.info import Envelope
from apr.tensors.options import Access
from apr.tensors.source import Source, Tensor


def open_streamed(storage: Storage, access: Access) -> Source:
    front, head = open_head(storage, access)
    links = parse_links(front.metadata.get("shards", []))
    files = [(front, head)]
    for link in links:
        shard = open_shard_file(storage, link)
        with located(f"shard {link.name!r}"):
            files.append(_shard(read_shard_front(shard, link, front), shard, head))

    tensors: dict[str, Tensor] = {}
    attached: dict[str, Data] = {}
    for part, file in files:
        for placed in part.entries:
            entry = placed.entry
            if entry.name is None:
                attached[entry.file or ""] = ChunkedData(file, placed)
            elif entry.name in tensors:
                raise FormatError(f"the tensor {entry.name!r} is in two of its files")
            elif entry.alias is not None:
                tensors[entry.name] = tensors[entry.alias]._replace(alias=entry.alias)
            else:
                data = ChunkedData(file, placed)
                tensors[entry.name] = Tensor(entry.dtype or "", entry.shape or (), data, entry.exact)

    return Source(
        name=storage.name,
        format="streamed",
        tensors=tensors,
        files=attached,
        metadata=Metadata.from_dict({key: item for key, item in front.metadata.items() if key != "shards"}),
        model_type=front.header.model_type,
        quality_score=front.header.quality_score or None,
        envelope=Envelope(
            header=front.header,
            compression=front.header.compression,
            checksummed=True,
            signer=front.signature.signer.fingerprint if front.signature else None,
            trusted=bool(access.keys.trust),
            encryption=front.key_block.describe() if front.key_block else None,
            locked=head.encrypted and head.key is None,
            shards=tuple(link.name for link in links),
        ),
        storages=[file.storage for _, file in files],
        audit=partial(audit, files),
    )


def open_head(storage: Storage, access: Access) -> tuple[Front, ChunkFile]:
    """A file that stands alone or heads a model, unlocked if `access` has a key."""
    front = read_front(storage, access.keys)
    refuse_lone_shard(front, storage.name)
    key = None
    if front.key_block and access.keys.decrypts:
        key = front.key_block.unlock(access.keys)
        front.authenticate(key)
    return front, ChunkFile(
        storage=storage,
        compression=front.header.compression,
        digests=front.digests,
        encrypted=front.key_block is not None,
        key=key,
        signed=front.signature is not None,
        check_crc=access.check,
        check_digest=bool(access.keys.trust),
    )


def _shard(front: Front, storage: Storage, head: ChunkFile) -> tuple[Front, ChunkFile]:
    key = None
    if front.key_block and head.key:
        key = front.key_block.unlock_shard(head.key.secret)
        front.authenticate(key)
    return front, replace(head, storage=storage, compression=front.header.compression, digests=True, key=key)
