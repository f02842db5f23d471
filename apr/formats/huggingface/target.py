"""Writing a Hugging Face folder: safetensors weights, with the attached files beside them."""

import errno
import json
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from apr.errors import UnsupportedError
from apr.formats.huggingface.folder import attachable
from apr.formats.huggingface.safetensors import SAFETENSORS_TYPES, header_notes, safetensors_parts, strings_of
from apr.storage.sinks import Destination, FileSink
from apr.storage.staging import create_staging, errors_naming, inherit_access, sync_folder
from apr.tensors.data import in_memory
from apr.tensors.job import Job
from apr.tensors.names import check_paths
from apr.tensors.shards import shard_name, split_into_shards, unsharded
from apr.tensors.source import Source
from apr.tensors.target import Naming, Part, Target, size_of, write_parts

_WEIGHTS = "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"


class FolderTarget(Target):
    name = "a Hugging Face folder"
    holds = frozenset({"files", "shard_size"})
    naming = Naming.HUGGING_FACE
    types = SAFETENSORS_TYPES

    def prepare(self, source: Source) -> Source:
        files, card, notes = dict(source.files), source.metadata.model_card, header_notes(source)
        if card and not any(path.lower() == "readme.md" for path in files):
            files["README.md"] = in_memory(card.to_huggingface().encode())
        there = attachable(self.destination_name)[0] if os.path.isdir(self.destination_name) else []
        if stale := [path for path in there if path not in files]:
            notes.append(f"already in the folder, and not this model's, so check them: {', '.join(stale)}")
        return replace(source, files=files, notes=notes)

    def _contents(self, source: Source) -> dict[str, Sequence[Part]]:
        if clash := next(filter(_is_weights, source.files), None):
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
            return {_WEIGHTS: safetensors_parts(tensors, strings)}
        named = {shard_name(_WEIGHTS, n, len(shards)): shard for n, shard in enumerate(shards, 1)}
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
        assert isinstance(destination, str)
        contents = self._contents(source)
        total, done = sum(map(size_of, contents.values())), 0
        folder = os.path.realpath(destination)
        exists = os.path.exists(folder)
        with errors_naming(destination):
            if exists:
                _check_room(folder, contents)
            # Inside a folder that exists, since it may be a mount point or its parent read-only.
            staging = create_staging(os.path.join(folder, "model") if exists else folder, folder=True)
        try:
            with errors_naming(destination, only_within=staging.path):
                for path, parts in contents.items():
                    staged = os.path.join(staging.path, path)
                    os.makedirs(os.path.dirname(staged), exist_ok=True)
                    with FileSink.create(staged, sync=self.options.sync) as sink:
                        done += write_parts(parts, sink, job.part(done, total))
            with errors_naming(destination):
                if exists:
                    _move_in(staging.path, folder, contents)
                else:
                    staging.move_to(folder)
                if self.options.sync:
                    sync_folder(folder)
                    sync_folder(os.path.dirname(folder))
        finally:
            staging.discard()
        return total


def _is_weights(name: str) -> bool:
    return unsharded(name.lower()) in (_WEIGHTS, _INDEX)


def _check_room(folder: str, paths: Iterable[str]) -> None:
    if not os.path.isdir(folder):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    for path in paths:
        place = os.path.join(folder, path)
        parent = os.path.dirname(place)
        if os.path.realpath(parent) != parent:
            raise OSError(errno.ELOOP, f"{path!r} would be written through a link, outside the folder")
        if os.path.isdir(place) or os.path.isfile(parent):
            raise FileExistsError(errno.EEXIST, f"{path!r} collides with what is in the folder")


def _move_in(staging: str, folder: str, paths: Collection[str]) -> None:
    """Replace the model in a folder that exists, and leave whatever else is there."""
    for path in paths:
        place = os.path.join(folder, path)
        os.makedirs(os.path.dirname(place), exist_ok=True)
        if os.path.isfile(place):
            inherit_access(os.path.join(staging, path), os.stat(place))
        os.replace(os.path.join(staging, path), place)
    for name in os.listdir(folder):
        if _is_weights(name) and name not in paths:  # They would be loaded in place of the new ones.
            os.unlink(os.path.join(folder, name))
