"""Writing a model one tensor at a time."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self, Unpack

from apr.checkpoints.quantization_config import refuse_declared_scheme
from apr.constants import MAX_ENTRIES
from apr.container.incremental import IncrementalFile
from apr.container.streamed import open_streamed
from apr.container.target import StreamedTarget
from apr.container.writing import describe, items_of, new_settings
from apr.conversion.convert import convert
from apr.conversion.describe import ModelOptions, attachment
from apr.conversion.destination import ModelOutput, removal_notes, upload_for
from apr.conversion.encode import encode_tensors
from apr.conversion.labels import with_cast_dtype
from apr.conversion.report import Report, TensorReport, warn_caller
from apr.conversion.reporting import flatten_notes, tensor_reports, warnings_of
from apr.conversion.request import check_request
from apr.conversion.targets import choose_target, format_of
from apr.dtypes import DTYPES
from apr.errors import UsageError, check_limit
from apr.garbage import without_full_collections
from apr.metadata.values import check_value
from apr.planning.globs import mark_exact
from apr.planning.plan import plan_types
from apr.planning.policy import Policy
from apr.planning.refusals import missing_importance
from apr.security.keys import Identity, Keyring, Protection
from apr.storage.local import LocalFile
from apr.storage.staging import Staging, create_staging, errors_naming
from apr.storage.urls import is_url, path_or_url, public_name
from apr.tensors.arrays import Array, tensor_of
from apr.tensors.data import Data, in_memory
from apr.tensors.job import Job
from apr.tensors.names import PathSet
from apr.tensors.options import Access, Path, SaveOptions, WriteOptions, check_keywords, given
from apr.tensors.source import Source, Tensor

_WRITTEN = in_memory(b"")  # stands for a tensor's bytes, so that the caller's array can be freed


class Writer:
    """Writes a model that need not fit in memory: each tensor goes to disk as it is added.

    The file appears when the `with` block ends, or on `close`; after an error the old file stays. It takes
    `save`'s options, but `quantize` names one block type, since a mix needs the whole model.
    """

    def __init__(self, path: Path, **options: Unpack[SaveOptions]) -> None:
        check_keywords(options, SaveOptions)
        if refused := ", ".join(sorted(given(options) & {"lora", "base", "target_size"})):
            raise UsageError(f"a Writer takes no {refused}; give it to convert, once the model is written")
        quantize = options.get("quantize")
        if quantize is not None and str(quantize).upper() not in DTYPES:
            types = ", ".join(name for name, dtype in DTYPES.items() if dtype.encodable).lower()
            raise UsageError(
                f"a Writer cannot mix types, so quantize must be one of {types}, not {quantize!r}"
            )
        self._started = time.perf_counter()
        name = path_or_url(path)
        self._kind = format_of(name, lenient=True)
        self._options: SaveOptions = {**options}
        self._job = Job(options.get("threads"), options.get("progress"))
        self._policy = replace(Policy.of(options, by_role=self._kind == "gguf"), mixes=False)
        self._source = ModelOptions.of(options).applied_to(Source(name=public_name(name), format="memory"))
        self._upload = upload_for(name, self._kind, self._source, options)
        self._path = self._upload.path if self._upload else os.path.join(os.getcwd(), name)
        self._custom = dict(self._source.metadata.custom)
        self._tensors: dict[str, Tensor] = {}
        self._rows: list[TensorReport] = []
        self._importance_warning: str | None = None
        self._paths = PathSet()
        self._attached: list[str] = []
        self._input_size = 0
        self._lock = threading.RLock()
        self._report: Report | None = None
        self._staging: Staging | None = None
        self._identity: Identity | None = None
        self._file: IncrementalFile | None = None
        self._uploading = ExitStack()

        self._final = choose_target(self._source, self._kind, self._path, self._options)
        self._uploading.enter_context(self._upload or nullcontext())
        try:
            self._start()
        except BaseException:
            self._abort()
            raise

    def _start(self) -> None:
        target = self._final
        is_guided = self._policy.imatrix is not None or self._policy.calibration
        if not isinstance(target, StreamedTarget) or target.shard_size or is_guided:
            target = self._start_gathering()
        first_path = os.path.join(self._staging.path, "model.apr") if self._staging else self._path
        output = ModelOutput(first_path, "apr", self._source)
        settings = new_settings(target.compression(self._source), target.options.protection)
        self._file = IncrementalFile(output, settings, sync=target.options.sync)
        for name, data in self._source.files.items():
            self._attach(name, data)

    def _start_gathering(self) -> StreamedTarget:
        """Gather the tensors in a temporary file, for an output that needs the whole model at once.

        The file is encrypted if the output is.
        """
        # Refuse now what `close` would refuse after all the work.
        request = check_request(self._source, self._path, self._kind, self._options, policy=self._policy)
        if isinstance(request.output, ModelOutput):
            request.output.check_early()
        calibration = self._policy.calibration
        for guide in calibration.texts if calibration else [self._policy.imatrix]:
            if isinstance(guide, str | os.PathLike) and not is_url(os.fsdecode(guide)):
                os.stat(guide)
        with errors_naming(self._path):
            self._staging = create_staging(os.path.realpath(self._path), folder=True, mode=0o700)
        if given(self._options) & {"password", "recipients"}:
            self._identity = Identity.generate()
        recipients = (self._identity.public_key,) if self._identity else ()
        return StreamedTarget(
            WriteOptions(protection=Protection(recipients=recipients), sync=False), self._path
        )

    def set_metadata(self, key: str, value: Any) -> None:
        """Set a key of the metadata's `custom` map."""
        with self._lock:
            self._open_file()
            self._custom |= check_value({key: value}, "custom")
            self._policy = replace(self._policy, own_keys=self._policy.own_keys | {key})

    def add_tensor(self, name: str, array: Array, exact: bool = False) -> None:
        """Write a tensor; the array may then be reused. An `exact` one is never quantized or cast."""
        tensors: Mapping[str, Tensor] = {name: tensor_of(name, array)._replace(exact=bool(exact))}
        with self._lock:
            self._open_file()
            if name in self._tensors:
                raise UsageError(f"{self._source.name} already has a tensor {name!r}")
            size, rows = tensors[name].data.size, list[TensorReport]()
            if not self._staging:
                alone = mark_exact(replace(self._source, tensors=tensors), self._policy.exact)
                plan = plan_types(alone, self._policy, self._final.types)
                missing = missing_importance(alone, plan, self._policy, None)
                self._importance_warning = self._importance_warning or missing
                tensors = encode_tensors(alone, plan, None).tensors
                rows = tensor_reports(alone.tensors, tensors, plan, keeps_aliases=True)
            self._append(tensors, {}, size)
            self._tensors[name] = tensors[name]._replace(data=_WRITTEN)
            self._rows += rows

    def add_file(self, path: str, data: bytes | bytearray | memoryview | str | os.PathLike[str]) -> None:
        """Attach a file under a relative path. `data` is bytes, text, or a `pathlib.Path` to read."""
        if "files" not in self._final.holds:
            raise UsageError(f"{self._final.name} cannot hold files; a streamed .apr file can")
        with self._lock:
            self._attach(path, attachment(path, data))

    @without_full_collections
    def close(self) -> Report:
        """Finish the file, put it in place and return the report. Called again, it returns the same one."""
        with self._lock:
            if self._report is None:
                with self._aborting_on_error() as file:
                    self._report = self._uploaded(self._finish(file))
                self._abort()
                warn_caller(self._report.warnings)
            return self._report

    def _finish(self, file: IncrementalFile) -> Report:
        metadata = replace(self._source.metadata, custom=self._custom)
        size = file.commit(describe(replace(self._source, metadata=metadata, tensors=self._tensors)))
        if self._staging:
            access = Access(Keyring(identities=(self._identity,) if self._identity else ()))
            with closing(open_streamed(LocalFile(file.output.path, mmap=True), access)) as gathered:
                options: SaveOptions = {**self._options, "metadata": None, "files": None}
                named = replace(gathered, name=self._source.name, format="memory")
                return convert(check_request(named, self._path, self._kind, options, policy=self._policy))
        return Report(
            source="<arrays>",
            destination=self._source.name,
            source_size=self._input_size,
            size=size,
            seconds=time.perf_counter() - self._started,
            tensors=tuple(self._rows),
            notes=(*flatten_notes(self._rows, self._tensors, self._final), *removal_notes(file.output)),
            warnings=(
                *filter(None, [self._importance_warning]),
                *warnings_of(self._rows, self._policy, self._tensors, self._tensors),
            ),
        )

    def _uploaded(self, report: Report) -> Report:
        if self._upload is None:
            return report
        if self._staging:
            self._staging.discard()
        model = replace(self._source, tensors=self._tensors, files=dict.fromkeys(self._attached, _WRITTEN))
        self._upload.send(model, self._job)
        return replace(self._upload.reported(report), usage=None, seconds=time.perf_counter() - self._started)

    def _attach(self, path: str, data: Data) -> None:
        self._open_file()
        self._paths.add(path, UsageError)
        self._attached.append(path)
        if self._policy.retypes and not self._staging:
            with self._aborting_on_error():  # Scales that were added before it are spoiled already.
                refuse_declared_scheme(replace(self._source, files={path: data}))
        self._append({}, {path: with_cast_dtype(path, data, self._policy)}, data.size)

    def _append(self, tensors: Mapping[str, Tensor], files: Mapping[str, Data], input_size: int) -> None:
        with self._aborting_on_error() as file:
            check_limit("the number of tensors and attached files", len(file.entries) + 1, MAX_ENTRIES)
            file.append(items_of(tensors, files, file.settings.compression), self._job)
        self._input_size += input_size

    def _open_file(self) -> IncrementalFile:
        if self._file is None:
            state = "is closed" if self._report else "failed, and wrote nothing"
            raise UsageError(f"the Writer of {self._source.name} {state}")
        return self._file

    @contextmanager
    def _aborting_on_error(self) -> Iterator[IncrementalFile]:
        """Abort the file on any error, since nothing can be added after a tensor that is half written."""
        file = self._open_file()
        try:
            yield file
        except BaseException:
            self._abort()
            raise

    def _abort(self) -> None:
        with self._lock:
            if self._file:
                self._file.abort()
            if self._staging:
                self._staging.discard()
            self._file = None
            self._uploading.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._abort()
