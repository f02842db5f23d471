"""A streamed file whose entries are not known beforehand."""

from collections.abc import Sequence
from contextlib import closing

from apr.constants import MIB
from apr.container.header_block import Description, Sealing, build_front, front_size
from apr.container.payload import Item, PayloadWriter
from apr.container.table import Entry, pack_table
from apr.container.writing import finish
from apr.storage.local import LocalFile
from apr.storage.sinks import AtomicFile
from apr.tensors.data import StoredData
from apr.tensors.job import Job
from apr.tensors.target import write_parts

_FRONT_RESERVED = MIB
_WORTH_COMPACTING = 64 * MIB


class GrowingFile:
    """Reserves room for the front. If that is too little, or much of a small file, the payload is moved."""

    def __init__(self, path: str, sealing: Sealing, *, sync: bool) -> None:
        self.path = path
        self.sealing = sealing
        self._sync = sync
        self.entries: list[Entry] = []
        self._sink = AtomicFile(path, sync=sync)
        self._payload = PayloadWriter(self._sink, _FRONT_RESERVED, sealing)

    def append(self, items: Sequence[Item], job: Job) -> None:
        self._payload.append(items, job)
        self.entries += (entry for entry, _ in items)

    def commit(self, description: Description) -> int:
        """Put the file in place, and return its size."""
        payload, table = self._payload, pack_table(self.entries)
        size = front_size(description, table, payload.chunk_count, self.sealing)
        stays = size <= _FRONT_RESERVED and payload.size > _WORTH_COMPACTING
        front = build_front(
            description, table, payload.records, self.sealing, _FRONT_RESERVED if stays else size
        )
        with self._sink if stays else AtomicFile(self.path, sync=self._sync) as sink:
            if not stays and payload.size:
                with closing(LocalFile(self._sink.temporary_path, mmap=False)) as written:
                    write_parts([front, StoredData(written, _FRONT_RESERVED, payload.size)], sink, Job())
            written_size = finish(sink, front, payload, self.sealing).size
        self.abort()
        return written_size

    def abort(self) -> None:
        self._sink.abort()
