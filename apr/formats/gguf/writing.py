"""Writes a GGUF model's file or parts, here or on an executor's workers, and puts them in place."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

from apr.formats.gguf.split import part_paths
from apr.storage.locks import commit_lock
from apr.storage.output import Output
from apr.storage.paths import own_entry
from apr.storage.sinks import FileSink, replaced_file
from apr.storage.staging import errors_naming
from apr.storage.switch import finish_switch, switch_files
from apr.storage.system import Permissions, inherit_access, permissions_of, staging_mode
from apr.tensors.cluster import cluster_map
from apr.tensors.job import Job
from apr.tensors.options import WriteOptions
from apr.tensors.shards import attempt_path
from apr.tensors.source import Source
from apr.tensors.target import Part, size_of, write_parts


def write_files(
    files: Mapping[str, Sequence[Part]], source: Source, output: Output, job: Job, options: WriteOptions
) -> int:
    model = own_entry(output.name)
    # Without the lock, another writer could be halfway through replacing the parts.
    with errors_naming(output.name), commit_lock(model):
        places = checked_places(output, files)
        old = _old_permissions(output, model)
    beside = output.path if output.path in places else model
    with output.staging_folder(beside, staging_mode(old)) as folder:
        write = partial(_write_file, folder=folder, sync=options.sync)
        staged = cluster_map(write, list(files.values()), size_of, job, options.executor, source)
        _commit(output, dict(zip(staged, files, strict=True)), sync=options.sync)
    return sum(map(size_of, files.values()))


def _write_file(contents: Sequence[Part], job: Job, *, folder: str, sync: bool) -> str:
    path = attempt_path(folder)
    with FileSink.create(path, sync=sync) as sink:
        write_parts(contents, sink, job)
    return path


def _commit(output: Output, files: Mapping[str, str], *, sync: bool) -> None:
    """Replace the model by the staged files, each given with its final path, the first part first.

    The output's name stands for one file or for its parts, so the other form is removed. When one file
    replaces another, any parts beside it belong to another model, and stay.
    """
    model = own_entry(output.name)
    with (
        output.committing(output.path if output.name in files.values() else model),
        errors_naming(output.name),
    ):
        finish_switch(model, sync=sync)
        places = dict(zip(files, checked_places(output, files.values()), strict=True))
        is_one_file, was_one_file = output.path in places.values(), os.path.lexists(model)
        earlier = [] if is_one_file and was_one_file else part_paths(model)
        if was_one_file and not is_one_file:
            earlier.append(model)
        if old := _old_permissions(output, model):
            for staged in files:
                inherit_access(staged, old)
        switch_files(output, places, sync=sync)
        if output.replace:
            with suppress(OSError):  # The new model is whole, so the write has not failed.
                output.remove(earlier)


def _old_permissions(output: Output, model: str) -> Permissions | None:
    """Return who may use the model that is being replaced, whether it is one file or any number of parts."""
    if one_file := replaced_file(output.path):
        return one_file
    return next(map(permissions_of, filter(os.path.isfile, part_paths(model))), None)


def checked_places(output: Output, paths: Collection[str]) -> list[str]:
    """Return where the files go, or raise. One file follows a link. Parts go beside it, as names matter."""
    is_one_file = output.name in paths
    places = [output.path] if is_one_file else list(map(own_entry, paths))
    for place in (output.path, *places):
        replaced_file(place)
    in_the_way = () if output.replace or is_one_file else part_paths(own_entry(output.name))
    output.check_replaceable({output.path, *places}, in_the_way)
    return places
