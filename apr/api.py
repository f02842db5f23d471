"""Saving, loading, opening, inspecting, verifying, converting, measuring and releasing."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from numpy.typing import DTypeLike

from apr.constants import MMAP_THRESHOLD
from apr.conversion.destination import check_before_opening, imatrix_output, text_and_destination
from apr.conversion.report import Report, warn_caller
from apr.conversion.saving import convert_and_warn, save_model, source_of, write_model
from apr.conversion.targets import format_of
from apr.dtypes import float_dtype
from apr.errors import ModelTypeError, UsageError, needs_extra, plain_memory_errors
from apr.evaluation.result import Evaluation
from apr.formats.opening import Origin, open_source
from apr.garbage import without_full_collections
from apr.security.keys import SigningKey
from apr.storage.base import Bytes, MemoryStorage
from apr.storage.sinks import MemorySink
from apr.storage.urls import Url, is_url, path_or_url
from apr.tensors.info import ModelInfo
from apr.tensors.job import Job, Progress
from apr.tensors.loading import load_all
from apr.tensors.options import (
    Access,
    CalibrationTexts,
    Lora,
    OpenOptions,
    Path,
    Readable,
    SaveOptions,
    mapping_option,
)
from apr.tensors.reader import Reader
from apr.tensors.source import Source
from apr.tensors.team import Hardware
from apr.tensors.verification import verify_model

if TYPE_CHECKING:
    from concurrent.futures import Executor

Value = TypeVar("Value")


@without_full_collections
@plain_memory_errors()
def save(model: object, path: Path, **options: Unpack[SaveOptions]) -> Report:
    """Write a mapping of names to arrays or an estimator (streamed layout), or a dataclass or bytes (plain).

    The file is replaced only once the new one is whole. A path that ends in .gguf, .safetensors or "/"
    gets that format.
    """
    return save_model(model, path, options)


@without_full_collections
@plain_memory_errors()
def save_to_bytes(model: object, **options: Unpack[SaveOptions]) -> bytes:
    """Return the bytes of the .apr file that `save` would write."""
    sink = MemorySink()
    write_model(model, sink, "apr", options)
    return sink.content()


@without_full_collections
@plain_memory_errors()
def convert(
    source: Readable | Mapping[str, Any], destination: Path, **options: Unpack[SaveOptions]
) -> Report:
    """Write a model as `destination`'s ending says: .apr, .gguf, .safetensors, or "/" for a folder.

    `source` is what `open` takes, a mapping of arrays, or a Reader. A model that needs keys comes as one.
    """
    path = path_or_url(destination)
    kind = format_of(path)
    if isinstance(source, Mapping):
        return convert_and_warn(source_of(source), path, kind, options)
    storage_options = mapping_option(options, "storage_options")
    check_before_opening(path, kind, storage_options)
    with closing(open_source(source, _source_access(source, path, storage_options))) as opened:
        return convert_and_warn(opened, path, kind, options)


@overload
def load(
    source: Readable, model_type: int | None = None, *, into: type[Value], **options: Unpack[OpenOptions]
) -> Value: ...
@overload
def load(
    source: Readable,
    model_type: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[OpenOptions],
) -> Any: ...
def load(
    source: Readable,
    model_type: int | None = None,
    *,
    into: Any = None,
    dtype: DTypeLike | None = None,
    **options: Unpack[OpenOptions],
) -> Any:
    """Read and check a whole model: a dict of writable arrays and QuantizedTensors, in their saved order.

    `dtype` dequantizes, and casts floating tensors that are not exact. A plain file gives its value as the
    dataclass `into`, or else its payload's bytes. Any other type than `model_type` is a ModelTypeError.
    """
    access = Access.of(options, mmap=False)
    return _load(source, model_type, into, dtype, access, map_above=None)


def load_mmap(
    source: Readable,
    model_type: int | None = None,
    *,
    into: Any = None,
    dtype: DTypeLike | None = None,
    **options: Unpack[OpenOptions],
) -> Any:
    """Load a model as read-only arrays, which are views of the file where its layout allows."""
    return _load(source, model_type, into, dtype, Access.of(options), map_above=0)


def load_auto(
    source: Readable,
    model_type: int | None = None,
    *,
    into: Any = None,
    dtype: DTypeLike | None = None,
    **options: Unpack[OpenOptions],
) -> Any:
    """Load a model as read-only arrays: read if it has up to MMAP_THRESHOLD bytes, and mapped otherwise."""
    return _load(source, model_type, into, dtype, Access.of(options), map_above=MMAP_THRESHOLD)


def load_from_bytes(
    data: Bytes,
    model_type: int | None = None,
    *,
    into: Any = None,
    dtype: DTypeLike | None = None,
    **options: Unpack[OpenOptions],
) -> Any:
    """Load a model from a file's bytes, as `load` does. The arrays are copies."""
    return _load(MemoryStorage(data), model_type, into, dtype, Access.of(options), map_above=None)


@without_full_collections
@plain_memory_errors()
def _load(
    origin: Origin,
    model_type: int | None,
    into: Any,
    dtype: DTypeLike | None,
    access: Access,
    map_above: int | None,
) -> Any:
    """Load a model, and map it if it is larger than `map_above`. None asks for writable copies."""
    cast = None if dtype is None else float_dtype(dtype)
    with closing(open_source(origin, access)) as source:
        source.require_model_type(model_type)
        if source.holds_estimator:
            raise ModelTypeError(f"{source.name}: it holds a scikit-learn estimator; use apr.sklearn.load")
        if source.value is not None:
            from apr.container.value import load_value

            return load_value(source, source.value, into, type_checked=model_type is not None)
        if into is not None:
            raise ModelTypeError(f"{source.name}: it holds tensors, not one value, so load it without into=")
        mapped = map_above is not None and access.mmap and source.size > map_above
        return load_all(source, cast, access.job, mapped=mapped, writable=map_above is None)


@without_full_collections
@plain_memory_errors()
def open(source: Readable, **options: Unpack[OpenOptions]) -> Reader:
    """Open a file of any format, a folder, `hf://owner/name`, a URL or a file object, reading no tensor."""
    access = Access.of(options)
    return Reader(open_source(source, access), access)


@without_full_collections
@plain_memory_errors()
def inspect(source: Readable, **options: Unpack[OpenOptions]) -> ModelInfo:
    """Describe a model without reading its tensors. An encrypted one needs no key."""
    with closing(open_source(source, replace(Access.of(options), headers_only=True))) as opened:
        return opened.info()


@without_full_collections
@plain_memory_errors()
def inspect_bytes(data: Bytes, **options: Unpack[OpenOptions]) -> ModelInfo:
    """Describe a model from a file's bytes, as `inspect` does."""
    return open_source(MemoryStorage(data), Access.of(options)).info()


@without_full_collections
@plain_memory_errors()
def verify(source: Readable, **options: Unpack[OpenOptions]) -> ModelInfo:
    """Check every byte that the format lets one check, and raise an AprError at the first fault.

    NaN or infinity is a FormatError in a quantized tensor's scales, and anywhere in a GGUF file.
    Only `trust` proves who signed a model. An encrypted one needs no key, but with one it is also decoded.
    A release's folder is checked against its SHA256SUMS, and with `trust` it may hold no other file.
    """
    access = Access.of(options)
    if isinstance(source, str | os.PathLike) and os.path.isdir(folder := path_or_url(source)):
        from apr.releases.checksums import is_checked_as_release, verify_release

        if is_checked_as_release(folder, access):
            return verify_release(folder, access, access.job)
    with closing(open_source(source, access)) as opened:
        verify_model(opened, access.job)
        return opened.info()


@plain_memory_errors()
def evaluate(
    reference: Readable | Reader,
    models: Readable | Reader | Sequence[Readable | Reader],
    *,
    text: Path | Sequence[str] | None = None,
    tokens: int | None = None,
    runtime: str | None = None,
    device: str | None = None,
    executor: "Executor | None" = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Evaluation]:
    """Measure how far each model's predictions are from the reference's, on at most `tokens`.

    `text` is the path of a text file, a data set or a folder, or a list of strings; without it, the reference
    writes one. A model that needs keys comes as a Reader. `runtime` is "torch" or "llama.cpp"; by default
    llama.cpp runs GGUF files if it is installed. `device` is where torch runs, and a Dask `executor` shares
    out the text. `progress` gets steps.
    """
    from apr.evaluation.evaluate import evaluate_sources

    job, hardware = Job(threads, progress), Hardware.of(device, executor, needs_dask=True)
    origins = [models] if isinstance(models, str) or not isinstance(models, Sequence) else models
    if not origins:
        raise UsageError("evaluate needs at least one model to compare with the reference")
    with ExitStack() as stack:
        sources = [stack.enter_context(_opened(each)) for each in (reference, *origins)]
        return evaluate_sources(sources[0], sources[1:], text, tokens, job, hardware, runtime)[1:]


@plain_memory_errors()
def imatrix(
    source: Readable | Reader,
    text: Path | Sequence[str] | Literal[True] | None = None,
    destination: Path | None = None,
    *,
    calibration_tokens: int | None = None,
    from_start: bool = False,
    parse_special: bool = True,
    device: str | None = None,
    executor: "Executor | None" = None,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write an importance matrix as llama-imatrix does, from at most `calibration_tokens`.

    With `imatrix(source, destination)`, the model writes its own text. A plain text gives llama-imatrix's
    tokens with `from_start=True, parse_special=False`. The other arguments are as for `evaluate`. The file is
    replaced only once the new one is whole.
    """
    given, path = text_and_destination(text, destination)
    job, hardware = Job(threads, progress), Hardware.of(device, executor, needs_dask=True)
    check_before_opening(path, "gguf", storage_options)
    with _opened(source, _source_access(source, path, storage_options)) as opened:
        with needs_extra("torch", "imatrix"):
            from apr.calibration.imatrix import write_imatrix
            from apr.texts.excerpts import PlainText

        plain = PlainText(from_start, parse_special)
        with imatrix_output(path, opened, job, {"storage_options": storage_options}) as output:
            write_imatrix(opened, given, plain, output, calibration_tokens, job, hardware)


@plain_memory_errors()
def release(
    source: Readable | Reader,
    folder: Path,
    *,
    quantize: str | Iterable[str] | None = None,
    target_size: int | str | Iterable[int | str] | None = None,
    calibration: CalibrationTexts | None = None,
    calibration_tokens: int | None = None,
    effort: str | None = None,
    text: Path | Sequence[str] | None = None,
    tokens: int | None = None,
    format: str = "gguf",
    shard_size: int | str | None = None,
    sign: SigningKey | Path | None = None,
    executor: "Executor | None" = None,
    threads: int | None = None,
    progress: Progress | None = None,
    sync: bool = True,
    force: bool = False,
    device: str | None = None,
    imatrix: Path | None = None,
    lora: Lora | None = None,
    name: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write a file for each recipe and target size, SHA256SUMS and a README.md, and return all their paths.

    Without a recipe or a size, the model's size decides. With `text`, `tokens` or `calibration=True`, the
    README has each file's measured loss. `sign` signs SHA256SUMS. A second call adds to the folder, and goes
    on from what is finished. Only `force` replaces or unlists a valid file.
    """
    from apr.releases.ladder import Ladder
    from apr.releases.making import make_release
    from apr.releases.remote import release_place
    from apr.releases.settings import ReleaseSettings

    settings = ReleaseSettings(
        quantize=quantize,
        target_size=target_size,
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        effort=effort,
        text=text,
        tokens=tokens,
        format=format,
        shard_size=shard_size,
        sign=sign,
        sync=sync,
        force=force,
        device=device,
        imatrix=imatrix,
        lora=lora,
        name=name,
    )
    job, destination = Job(threads, progress), path_or_url(folder)
    with (
        release_place(destination, storage_options, shared=executor is not None) as place,
        _opened(source, _source_access(source, destination, storage_options)) as opened,
    ):
        origin = source if isinstance(source, str) else opened.name
        ladder = Ladder(opened, origin, place.path, settings, job, executor)
        outcome = make_release(ladder, on_step=lambda _: None)
        paths = place.publish(outcome.paths, opened, job)
    warn_caller(outcome.warnings)
    return paths


def _source_access(source: object, destination: str, storage_options: Mapping[str, Any] | None) -> Access:
    """Give the source a call's `storage_options`, unless they are for a destination of another protocol."""
    protocols = {
        Url(name).protocol for name in (source, destination) if isinstance(name, str) and is_url(name)
    }
    return Access.of({"storage_options": storage_options if len(protocols) == 1 else None})


def _opened(model: Readable | Reader, access: Access | None = None) -> AbstractContextManager[Source]:
    """Open a model for a `with` block, which leaves a caller's Reader open."""
    if isinstance(model, Reader):
        return nullcontext(source_of(model))
    return closing(open_source(model, access or Access()))
