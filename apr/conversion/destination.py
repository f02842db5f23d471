"""The destination of a conversion: which of the files there may go, and which must stay."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from apr.errors import UsageError
from apr.formats.multipart import ANOTHER_MODEL, PART_OF_SOURCE, is_whole_model, parts_in_use
from apr.storage.folders import LocalFolder
from apr.storage.output import Output
from apr.storage.paths import own_entry, real_path
from apr.storage.pinned import PinnedFile
from apr.storage.sinks import Destination, Sink, replaced_file
from apr.storage.staging import errors_naming, is_temporary
from apr.storage.system import check_writable_folder
from apr.storage.urls import Url, is_url, path_or_url
from apr.storage.watch import inputs_read
from apr.tensors.job import Job
from apr.tensors.options import Path, SaveOptions, mapping_option
from apr.tensors.shards import ShardName
from apr.tensors.source import Source

if TYPE_CHECKING:
    from apr.conversion.uploading import ModelUpload


def text_and_destination(first: Any, second: Path | None) -> tuple[Any, str]:
    """Return the two arguments `[TEXT] OUT`. A lone text must not be taken for OUT and overwritten."""
    if second is not None:
        return None if first is True else first, path_or_url(second)
    if not isinstance(first, str | os.PathLike):
        raise TypeError("imatrix needs a destination")
    if os.path.lexists(path := path_or_url(first)) and not path.lower().endswith(".gguf"):
        raise UsageError(f"{path} looks like a text; after it, name the file to write")
    return None, path


def check_before_opening(
    destination: str,
    kind: str,
    storage_options: Mapping[str, Any] | None = None,
    *,
    force: bool = True,
    sharded: bool = False,
    dry_run: bool = False,
) -> None:
    """Raise if the destination is taken, or is a URL that cannot be written, before any download."""
    if is_url(destination):
        from apr.conversion.uploading import RemoteDestination

        remote = RemoteDestination(Url(destination, storage_options), kind)
        remote.check(force=force, sharded=sharded, dry_run=dry_run)
    elif not force and (taken := _existing_output(destination, sharded=sharded)):
        raise UsageError(f"{taken} exists; pass --force to replace it")


def _existing_output(destination: str, *, sharded: bool) -> str | None:
    if os.path.isdir(destination):
        # A folder counts as empty if it holds only a killed writer's temporary files, or macOS's own.
        names = (name for name in os.listdir(destination) if not name.startswith(("._", ".DS_Store")))
        return None if all(map(is_temporary, names)) else destination
    if os.path.lexists(destination):
        return destination
    folder, name = os.path.split(destination)
    for other in sorted(os.listdir(folder or ".")) if sharded else ():
        if (shard := ShardName.parse(other)) and shard.model == name:
            return os.path.join(folder, other)  # It may belong to a head file that was renamed.
    return None


def upload_for(
    destination: str | Sink,
    kind: str,
    source: Source,
    options: SaveOptions,
    *,
    replace: bool = True,
    dry_run: bool = False,
) -> "ModelUpload | None":
    """Return the upload that a destination needs if it is a URL."""
    if not (isinstance(destination, str) and is_url(destination)):
        return None
    from apr.conversion.uploading import ModelUpload, RemoteDestination

    remote = RemoteDestination(Url(destination, mapping_option(options, "storage_options")), kind)
    shared = options.get("executor") is not None
    return ModelUpload(remote, source, replace=replace, shared=shared, dry_run=dry_run)


@contextmanager
def imatrix_output(
    destination: str, source: Source, job: Job, options: SaveOptions, *, replace: bool = True
) -> Iterator["ModelOutput"]:
    """Yield the output for an importance matrix, and then upload the file if the destination is a URL."""
    upload = upload_for(destination, "gguf", source, options, replace=replace)
    if upload and upload.replaces_source:
        raise UsageError(f"{upload.name} is an input; give the importance matrix another name")
    with upload or nullcontext():
        yield ModelOutput(upload.path if upload else destination, "gguf", source, replace)
        if upload:
            upload.send(source, job)


class ModelOutput(Output):
    """An output that replaces one model, with its shards, and harms neither another model nor the source.

    The exception is a model that is converted onto itself, which is then an edit: it is replaced as a
    whole, unless someone else has changed it meanwhile.
    """

    def __init__(
        self, name: str, kind: str, source: Source, replace: bool = True, inputs: Sequence[Source] = ()
    ) -> None:
        super().__init__(name, replace=replace)
        self._kind = kind
        files = source.local_files()
        self._source_paths: set[str] = set()
        if files and self._is_model_of(source, files):
            self.based_on = [file for file in files if file.is_in_place()]
        else:
            self._source_paths = {path for file in files for path in _both_ends(file.path)}
        for file in (file for other in inputs for file in other.local_files()):  # such as adapters
            self._source_paths.update(_both_ends(file.path))

    def _is_model_of(self, source: Source, files: Sequence[PinnedFile]) -> bool:
        first = files[0].path
        if source.format == "huggingface":
            return self.path in map(real_path, (source.name, os.path.dirname(first)))
        if self._kind == "folder":
            return len(files) == 1 and os.path.join(self.path, "model.safetensors") in _both_ends(first)
        return self.path == real_path(first)

    def check_early(self) -> None:
        """Raise if the file or the folder could not be written now. Call this before long work."""
        is_folder = self._kind == "folder"
        with errors_naming(self.name):
            if is_folder and os.path.exists(self.path):
                check_writable_folder(self.path)
            else:
                replaced_file(self.path)
                check_writable_folder(os.path.dirname(self.path))
        if not is_folder:
            self.check_replaceable([self.path])

    def check_replaceable(self, paths: Collection[str], removing: Collection[str] = ()) -> None:
        if parts := self._parts_of_source([*paths, *removing]):
            raise self.refusal(min(parts), PART_OF_SOURCE)
        if self.path in paths and not self.based_on and os.path.exists(self.path):
            others = (read for read in inputs_read() if isinstance(read, PinnedFile) and read.is_in_place())
            if any(real_path(file.path) == self.path for file in others):
                raise self.refusal(self.path, "is an input of this conversion")
        super().check_replaceable(paths, removing)

    def needed(self, paths: Collection[str]) -> Mapping[str, str]:
        folders: dict[str, dict[str, str]] = {}
        for path in paths:
            # A link to the file is how it belongs to a model in the link's folder.
            is_link = path == self.path and os.path.islink(self.name)
            for known_as in _both_ends(os.path.abspath(self.name)) if is_link else [own_entry(path)]:
                folder, name = os.path.split(known_as)
                folders.setdefault(folder, {})[name] = path
        needed = {
            files[name]: reason
            for folder, files in folders.items()
            for name, reason in parts_in_use(LocalFolder(folder), files).items()
        }
        for path in {*paths} - {self.path}:
            folder, name = os.path.split(path)
            if is_whole_model(LocalFolder(folder), name, self._kind):
                needed[path] = ANOTHER_MODEL
        return needed | dict.fromkeys(self._parts_of_source(paths), PART_OF_SOURCE)

    def _parts_of_source(self, paths: Collection[str]) -> list[str]:
        return [path for path in paths if self._source_paths and own_entry(path) in self._source_paths]

    @contextmanager
    def committing(self, lock: str | None = None) -> Iterator[None]:
        with super().committing(lock):
            if self._kind != "apr" or not os.path.isfile(self.path):
                yield
                return
            from apr.container.shards.cleanup import listed_shards, remove_old_shards

            folder, name = os.path.split(self.path)
            old_shards = listed_shards(LocalFolder(folder), name)
            yield
            if old_shards:
                remove_old_shards(self, old_shards)


def _both_ends(path: str) -> tuple[str, str]:
    """Return the path of the directory entry itself, and of the file that it leads to if it is a link."""
    return own_entry(path), real_path(path)


def removal_notes(output: Destination) -> list[str]:
    """Return a note for the report that names every file that the write removed."""
    if not isinstance(output, Output) or not output.removed:
        return []
    folder = output.path if os.path.isdir(output.path) else os.path.dirname(output.path)
    names = ", ".join(os.path.relpath(path, folder) for path in output.removed)
    return [f"removed, as part of the model that was replaced: {names}"]
