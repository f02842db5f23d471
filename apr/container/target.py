"""The streamed layout as a target."""

from contextlib import nullcontext

from apr.byte_sizes import parse_size
from apr.container.front import Sealing
from apr.container.shards.cleanup import replacing
from apr.container.writing import StreamedFile, describe, items_of, new_sealing
from apr.conversion.targets import DEPEND_ON_FORMAT
from apr.security.keys import Protection
from apr.storage.sinks import Destination, open_sink
from apr.tensors.job import Job
from apr.tensors.options import SaveOptions
from apr.tensors.source import Source
from apr.tensors.target import Target

_SHARD_SIZE_ON_A_CLUSTER = "2GB"


class StreamedTarget(Target):
    name = "the streamed layout"
    holds = DEPEND_ON_FORMAT
    keeps_aliases = True

    def __init__(self, options: SaveOptions) -> None:
        super().__init__(options)
        self.protection = Protection.of(
            options.get("sign"), options.get("password"), options.get("recipients")
        )
        size = options.get("shard_size")
        if (executor := options.get("executor")) is not None:
            if not hasattr(executor, "submit") or hasattr(executor, "get_executor"):
                raise TypeError(
                    "executor must be a concurrent.futures.Executor, such as Dask's client.get_executor()"
                )
            size = _SHARD_SIZE_ON_A_CLUSTER if size is None else size
        self.shard_size = None if size is None else parse_size(size)

    def size(self, source: Source) -> int | None:
        sealing = new_sealing(self.compression(source), self.protection)
        if self.shard_size:
            from apr.container.shards.writing import ShardedModel

            return ShardedModel(source, sealing, self.shard_size).size(self.destination_name)
        return _single_file(source, sealing).size

    def write(self, source: Source, destination: Destination, job: Job) -> int:
        sealing = new_sealing(self.compression(source), self.protection)
        if self.shard_size:
            from apr.container.shards.writing import ShardedModel

            if not isinstance(destination, str):
                raise ValueError("shards are several files, so they need a path")
            model = ShardedModel(source, sealing, self.shard_size)
            return model.write(destination, job, self.options.get("executor"), sync=self.sync)
        file = _single_file(source, sealing)
        clearing = replacing(destination) if isinstance(destination, str) else nullcontext()
        with clearing, open_sink(destination, sync=self.sync) as sink:
            return file.write(sink, job).size


def _single_file(source: Source, sealing: Sealing) -> StreamedFile:
    items = items_of(source.tensors, source.files, sealing.compression)
    return StreamedFile(describe(source), items, sealing)
