"""Writing a model one tensor at a time."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Self, Unpack

from apr.constants import MAX_ENTRIES
from apr.container.growing import GrowingFile
from apr.container.streamed import open_streamed
from apr.container.writing import describe, items_of, new_sealing
from apr.conversion.convert import attachment, convert_source, described
from apr.conversion.plan import Planner
from apr.conversion.streamed import StreamedTarget
from apr.conversion.targets import choose_target, format_of
from apr.dtypes import DTYPES
from apr.errors import check_limit
from apr.metadata.values import check_value
from apr.model.arrays import Array, tensor_of
from apr.model.data import Data, in_memory
from apr.model.job import Job
from apr.model.names import check_paths
from apr.model.options import Access, Path, SaveOptions, check_keywords, given
from apr.model.source import Source, Tensor
from apr.security.keys import Identity, Keyring
from apr.storage.local import LocalFile
from apr.storage.staging import claim, naming

_WRITTEN = in_memory(b"")  # stands for a tensor's bytes, so that the caller's array can be freed


class Writer:
    """Writes a model that need not fit in memory: each tensor goes to disk as it is added.

    The file appears when the `with` block ends, or on `close`; after an error the old file stays. It takes
    `save`'s options, but `quantize` names one block type, since a mix needs the whole model.
    """

    def __init__(self, path: Path, **options: Unpack[SaveOptions]) -> None:
        check_keywords(options, SaveOptions)
        quantize = options.get("quantize")
        if quantize is not None and str(quantize).upper() not in DTYPES:
            types = ", ".join(name for name, dtype in DTYPES.items() if dtype.encodable).lower()
            raise ValueError(
                f"a Writer cannot mix types, so quantize must be one of {types}, not {quantize!r}"
            )
        self._path = os.fsdecode(path)
        self._options = options = {**options, "pure": True}
        self._source = described(Source(name=self._path, format="memory"), options)
        self._custom = dict(self._source.metadata.custom)
        self._planner = Planner(options)
        self._kind = format_of(self._path, lenient=True)
        target = choose_target(self._source, self._kind, options)
        self._tensors: dict[str, Tensor] = {}
        self._paths: list[str] = []
        self._staging = self._identity = None
        self._failed = False

        if not isinstance(target, StreamedTarget) or target.shard_size or "imatrix" in given(options):
            # These need the whole model, so it is gathered in a temporary file, under a key if it is secret.
            with naming(self._path):
                self._staging = claim(os.path.realpath(self._path) + ".gathered", folder=True, mode=0o700)
            self._identity = Identity.generate() if given(options) & {"password", "recipients"} else None
            target = StreamedTarget(
                {"recipients": self._identity.public_key if self._identity else None, "sync": False}
            )
            self._planner = Planner({})
        self._target = target
        self._job = Job(options.get("threads"), options.get("progress"))
        first_path = os.path.join(self._staging.path, "model.apr") if self._staging else self._path
        sealing = new_sealing(target.compression(self._source), target.protection)
        self._file: GrowingFile | None = GrowingFile(first_path, sealing, sync=target.sync)
        for name, data in self._source.files.items():
            self._append({}, {name: data})

    def set_metadata(self, key: str, value: Any) -> None:
        """Set a key of the metadata's `custom` map."""
        self._open_file()
        self._custom |= check_value({key: value}, "custom")

    def add_tensor(self, name: str, array: Array, exact: bool = False) -> None:
        """Write a tensor; the array may then be reused. An `exact` one is never quantized or cast."""
        self._open_file()
        tensor = tensor_of(name, array)._replace(exact=bool(exact))
        if name in self._tensors:
            raise ValueError(f"{self._path} already has a tensor {name!r}")
        alone = self._planner.mark_exact(replace(self._source, tensors={name: tensor}))
        self._append(self._planner.plan(alone, self._target).source.tensors, {})

    def add_file(self, path: str, data: bytes | bytearray | memoryview | str | os.PathLike[str]) -> None:
        """Attach a file under a relative path. `data` is bytes, text, or a `pathlib.Path` to read."""
        check_paths([*self._paths, path], ValueError)
        self._append({}, {path: attachment(path, data)})

    def close(self) -> None:
        """Finish the file and put it in place."""
        if self._file is None and not self._failed:
            return
        with self._failing_whole() as file:
            metadata = replace(self._source.metadata, custom=self._custom)
            file.commit(describe(replace(self._source, metadata=metadata, tensors=self._tensors)))
            if self._staging:
                self._convert_gathered(file.path)
        self._abort()

    def _convert_gathered(self, path: str) -> None:
        access = Access(Keyring(identities=(self._identity,) if self._identity else ()))
        with closing(open_streamed(LocalFile(path, mmap=True), access)) as gathered:
            options: SaveOptions = {**self._options, "metadata": None, "files": None}
            convert_source(replace(gathered, name=self._path), self._path, self._kind, options)

    def _append(self, tensors: Mapping[str, Tensor], files: Mapping[str, Data]) -> None:
        check_limit(
            "the number of tensors and attached files", len(self._tensors) + len(self._paths) + 1, MAX_ENTRIES
        )
        with self._failing_whole() as file:
            file.append(items_of(tensors, files, file.sealing.compression), self._job)
        self._tensors |= {name: tensor._replace(data=_WRITTEN) for name, tensor in tensors.items()}
        self._paths += files

    def _open_file(self) -> GrowingFile:
        if self._file is None:
            raise ValueError(
                f"the Writer of {self._path} {'failed, and wrote nothing' if self._failed else 'is closed'}"
            )
        return self._file

    @contextmanager
    def _failing_whole(self) -> Iterator[GrowingFile]:
        """After a fault in the middle of a tensor, nothing more can be added."""
        file = self._open_file()
        try:
            yield file
        except BaseException:
            self._failed = True
            self._abort()
            raise

    def _abort(self) -> None:
        if self._file:
            self._file.abort()
        if self._staging:
            self._staging.discard()
        self._file = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._abort()
