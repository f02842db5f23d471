"""The one path from any source to any format."""

import operator
import os
import time
from collections.abc import Mapping
from dataclasses import replace

from apr.container.header import MAX_QUALITY_SCORE
from apr.conversion.report import Report
from apr.conversion.targets import choose_target
from apr.errors import DecryptionError, LimitError, located
from apr.metadata.core import Metadata, stamped
from apr.metadata.values import check_value
from apr.planning.plan import Planner
from apr.storage.local import LocalFile
from apr.storage.sinks import Destination
from apr.tensors.data import Data, in_memory, whole
from apr.tensors.job import Job
from apr.tensors.names import check_paths
from apr.tensors.options import SaveOptions, check_keywords, given, mapping_option
from apr.tensors.source import Source


def convert_source(
    source: Source,
    destination: Destination,
    kind: str,
    options: SaveOptions,
    *,
    dry_run: bool = False,
    planner: Planner | None = None,
) -> Report:
    """Write `source` in the format that `targets.format_of` gave."""
    started = time.perf_counter()
    check_keywords(options, SaveOptions)
    job, planner = Job(options.get("threads"), options.get("progress")), planner or Planner(options)
    target = choose_target(source, kind, options)
    target.destination_name = destination if isinstance(destination, str) else "<bytes>"
    notes = [*source.notes, *_protection_notes(source, options)]
    copies = [] if target.keeps_aliases else [t.data for t in source.tensors.values() if t.alias]
    decoded_size = sum(data.size for data in (*source.contents(), *copies))
    source.allow_decoding(decoded_size)

    with located(source.name):
        prepared = target.prepare(planner.mark_exact(described(replace(source, notes=notes), options)))
        planned, rows = planner.plan(prepared, target)
    if "metadata.gguf" in planned.files and any(row.dtype != row.source_dtype for row in rows):
        from apr.formats.gguf.metadata import retyped

        planned = replace(planned, metadata=retyped(planned.metadata))
    if source.envelope.signed and "sign" in given(options) and not dry_run:
        source.verify(Job(job.threads))  # Or the new signature would vouch for an alteration.
    with located(target.destination_name, only=LimitError):
        size = target.size(planned) if dry_run else target.write(planned, destination, job)
    return Report(
        source=source.name,
        destination=target.destination_name,
        source_size=source.size or decoded_size,
        size=size,
        seconds=0 if dry_run else time.perf_counter() - started,
        tensors=tuple(rows),
        notes=tuple(planned.notes),
        warnings=tuple(planner.warnings(rows)),
    )


def _protection_notes(source: Source, options: SaveOptions) -> list[str]:
    asked = given(options)
    encrypts = bool(asked & {"password", "recipients"})
    if encrypts and "decrypt" in asked:
        raise ValueError("decrypt contradicts a new password or recipients")
    if source.envelope.encrypted and not encrypts and "decrypt" not in asked:
        raise DecryptionError(
            f"{source.name}: it is encrypted, and the output would not be. Give a new password or "
            "recipients, or ask for that with --decrypt (decrypt=True)"
        )
    if source.envelope.signed and "sign" not in asked:
        return [f"the signature by {source.envelope.signer} was left behind; the output is not signed"]
    return []


def described(source: Source, options: SaveOptions) -> Source:
    """The source with the metadata, attached files, type and score that the options give it."""
    model_type, score = options.get("model_type"), options.get("quality_score")
    if model_type is not None and operator.index(model_type) not in range(1 << 16):
        raise ValueError(f"model_type must be a ModelType or a number below 65,536, not {model_type}")
    if score is not None and operator.index(score) not in range(1, MAX_QUALITY_SCORE + 1):
        cause = ": 0 means that the model failed its checks" if score == 0 else f", not {score}"
        raise ValueError(f"quality_score must be from 1 to {MAX_QUALITY_SCORE}{cause}")
    added = {path: attachment(path, content) for path, content in mapping_option(options, "files").items()}
    files = {**source.files, **added}
    check_paths(files, ValueError)
    return replace(
        source,
        metadata=stamped(_merged(source.metadata, options.get("metadata"))),
        files=files,
        model_type=source.model_type if model_type is None else operator.index(model_type),
        quality_score=source.quality_score if score is None else operator.index(score),
    )


def _merged(metadata: Metadata, option: object) -> Metadata:
    if option is None:
        return metadata
    if isinstance(option, Metadata):
        return option
    if not isinstance(option, Mapping):
        raise TypeError(f"metadata must be a Metadata or a dict, not {type(option).__name__}")
    return replace(metadata, custom=metadata.custom | check_value(option, "custom"))


def attachment(path: str, content: object) -> Data:
    """The content of an attached file: bytes, text, or a `pathlib.Path` to read."""
    if isinstance(content, os.PathLike):
        return whole(LocalFile(os.fsdecode(content), mmap=False, held=False))
    if isinstance(content, str):
        return in_memory(content.encode())
    if isinstance(content, bytes | bytearray | memoryview):
        return in_memory(content)
    raise TypeError(f"the attached file {path!r} must be bytes, text or a Path, not {type(content).__name__}")
