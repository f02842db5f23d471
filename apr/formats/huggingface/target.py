"""Writing a Hugging Face folder: safetensors weights, with the attached files beside them."""

import errno
import json
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from apr.errors import UnsupportedError
from apr.formats.huggingface.folder import attachable
from apr.formats.huggingface.safetensors import SAFETENSORS_TYPES, header_notes, safetensors_parts, strings_of
from apr.formats.huggingface.weights import SAFETENSORS, WEIGHTS, index_of, indexed_shards
from apr.storage.output import Output, final_name
from apr.storage.sinks import Destination, FileSink
from apr.storage.staging import create_staging, errors_naming, inherit_access, sync_folder
from apr.tensors.data import in_memory
from apr.tensors.job import Job
from apr.tensors.names import check_paths
from apr.tensors.shards import shard_name, split_into_shards, unsharded
from apr.tensors.source import Source
from apr.tensors.target import Naming, Part, Target, size_of, write_parts

_INDEX = index_of(SAFETENSORS)


class FolderTarget(Target):
    name = "a Hugging Face folder"
    holds = frozenset({"files", "shard_size"})
    naming = Naming.HUGGING_FACE
    types = SAFETENSORS_TYPES

    def prepare(self, source: Source) -> Source:
        files, card, notes = dict(source.files), source.metadata.model_card, header_notes(source)
        if card and not any(path.lower() == "readme.md" for path in files):
            files["README.md"] = in_memory(card.to_huggingface().encode())
        folder = self.destination_name
        there, others = attachable(folder) if os.path.isdir(folder) else ([], [])
        if os.path.realpath(source.name) != os.path.realpath(folder):
            there += sorted(name for name in others if unsharded(name) in WEIGHTS and not _is_weights(name))
        if stale := [path for path in there if path not in files]:
            notes.append(f"already in the folder, and not this model's, so check them: {', '.join(stale)}")
        return replace(source, files=files, notes=notes)

    def _contents(self, source: Source) -> dict[str, Sequence[Part]]:
        if clash := next((path for path in source.files if _is_weights(path.lower())), None):
            raise UnsupportedError(
                f"{source.name}: the attached file {clash!r} would be taken for the weights"
            )
        contents: dict[str, Sequence[Part]] = {path: [data] for path, data in source.files.items()}
        contents |= self._weights(source)
        check_paths(contents)
        return contents

    def _weights(self, source: Source) -> dict[str, Sequence[Part]]:
        tensors = {name: tensor._replace(alias=None) for name, tensor in source.tensors.items()}
        strings = {"format": "pt"} | strings_of(source)  # transformers asks for the format
        size = self.options.shard_size
        shards = [tensors] if size is None else split_into_shards(tensors, size, lambda _, t: t.data.size)
        if len(shards) == 1:
            return {SAFETENSORS: safetensors_parts(tensors, strings)}
        named = {shard_name(SAFETENSORS, n, len(shards)): shard for n, shard in enumerate(shards, 1)}
        index = {
            "metadata": {"total_size": sum(tensor.data.size for tensor in tensors.values())},
            "weight_map": {name: file for file, shard in named.items() for name in shard},
        }
        return {
            **{file: safetensors_parts(shard, strings) for file, shard in named.items()},
            _INDEX: [json.dumps(index, indent=2).encode()],
        }

    def size(self, source: Source) -> int:
        return sum(map(size_of, self._contents(source).values()))

    def write(self, source: Source, destination: Destination, job: Job) -> int:
        assert isinstance(destination, Output)
        contents, folder, sync = self._contents(source), destination.path, self.options.sync
        total, done = sum(map(size_of, contents.values())), 0
        exists = os.path.exists(folder)
        with errors_naming(destination.name):
            if exists:
                _check_folder(destination, contents)
            # Inside a folder that exists, since it may be a mount point or its parent read-only.
            staging = create_staging(os.path.join(folder, "model") if exists else folder, folder=True)
        try:
            with errors_naming(destination.name, only_within=staging.path):
                for path, parts in contents.items():
                    staged = os.path.join(staging.path, path)
                    os.makedirs(os.path.dirname(staged), exist_ok=True)
                    with FileSink.create(staged, sync=sync) as sink:
                        done += write_parts(parts, sink, job.part(done, total))
            if exists or not _create_folder(destination, staging.path, sync=sync):
                with (
                    destination.committing(os.path.join(folder, SAFETENSORS)),
                    errors_naming(destination.name),
                ):
                    _replace_model(destination, staging.path, contents, sync=sync)
        finally:
            staging.discard()
        return total


def _is_weights(name: str) -> bool:
    return name == _INDEX or unsharded(final_name(name)) == SAFETENSORS


def _check_folder(output: Output, paths: Collection[str]) -> list[str]:
    """Raise unless these files can go into the folder. Returns the old weights that would be left over."""
    folder = output.path
    if not os.path.isdir(folder):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    for path in paths:
        place = os.path.join(folder, path)
        parent = os.path.dirname(place)
        if os.path.realpath(parent) != parent:
            raise OSError(errno.ELOOP, f"{path!r} would be written through a link, outside the folder")
        if os.path.isdir(place) or os.path.isfile(parent):
            raise FileExistsError(errno.EEXIST, f"{path!r} collides with what is in the folder")
    indexed = {name for name in indexed_shards(folder, _INDEX) if name.endswith(".safetensors")}
    old = [
        name for name in os.listdir(folder) if (_is_weights(name) or name in indexed) and name not in paths
    ]
    leftovers = [os.path.join(folder, name) for name in old]
    # An old model.safetensors cannot stay, since it would be loaded in place of new shards.
    output.check_replaceable([os.path.join(folder, path) for path in {*paths, SAFETENSORS}], leftovers)
    return leftovers


def _create_folder(output: Output, staged: str, *, sync: bool) -> bool:
    """Rename the staged folder into place. False if another writer has made the folder meanwhile."""
    with output.committing(), errors_naming(output.name):
        if sync:
            sync_folder(staged)
        try:
            os.replace(staged, output.path)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        if sync:
            sync_folder(os.path.dirname(output.path))
    return True


def _replace_model(output: Output, staging: str, paths: Collection[str], *, sync: bool) -> None:
    """Replace the model in a folder that exists, and leave whatever else is there."""
    leftovers = _check_folder(output, paths)
    moves = {path: (os.path.join(staging, path), os.path.join(output.path, path)) for path in paths}
    for staged, place in moves.values():
        os.makedirs(os.path.dirname(place), exist_ok=True)
        if os.path.isfile(place):
            inherit_access(staged, os.stat(place))

    def stage_interim_index(rename: Callable[[str], str]) -> str:
        with open(index[0], "rb") as file:
            content = json.load(file)
        content["weight_map"] = {name: rename(shard) for name, shard in content["weight_map"].items()}
        path = os.path.join(staging, rename(_INDEX))
        with FileSink.create(path, sync=sync) as sink:
            sink.write_at(0, json.dumps(content).encode())
        return path

    if _INDEX in moves:
        index = moves.pop(_INDEX)
        shards = dict(moves.pop(path) for path in paths if path in moves and _is_weights(path))
        output.move_in_shards(shards, index, stage_interim_index, sync=sync)
    else:
        output.move_in(*moves.pop(SAFETENSORS))
    for staged, place in moves.values():
        output.move_in(staged, place)
    output.remove(leftovers)
    if sync:
        sync_folder(output.path)
