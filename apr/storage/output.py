"""A destination that others may use too: the checks and the lock under which staged files move into it."""

import errno
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from apr.errors import FormatError
from apr.storage.locks import commit_lock
from apr.storage.pinned import PinnedFile
from apr.storage.staging import errors_naming, sync_file, sync_folder
from apr.storage.switch import switch_files
from apr.storage.watch import check_before_commit

_TAG = re.compile(r"\.[0-9a-f]{8}(?=(\.[^.]*)?$)")


class Output:
    """The path that one operation writes: a file, the head of some shards, or a folder.

    Unless it may `replace`, a file that is there by the time of the commit is an error and stays.
    """

    def __init__(self, name: str, *, replace: bool = True) -> None:
        self.name = name
        self.path = os.path.realpath(name)  # Write through a link, as open() does.
        self.replace = replace
        self.based_on: list[PinnedFile] = []  # files that it replaces by a changed copy of themselves
        self.removed: list[str] = []
        self._moved_in: set[str] = set()

    @classmethod
    def for_edit(cls, name: str) -> "Output":
        """Call this before reading the file. The commit fails if anyone else has changed it since."""
        output = cls(name)
        with suppress(OSError):  # Reading it will tell why.
            output.based_on.append(PinnedFile(name, os.stat(name)))
        return output

    def needed(self, paths: Collection[str]) -> Mapping[str, str]:
        """Those of these files that another model would miss if all of them went, each with the reason."""
        return {}

    def check_replaceable(self, paths: Collection[str], removing: Collection[str] = ()) -> None:
        """Raise unless these files may be written, while the others are removed."""
        taken = [path for path in paths if os.path.lexists(path)]
        if not self.replace and (in_the_way := [*taken, *removing]):
            raise self._appeared(in_the_way[0])
        needed = self.needed({*taken, *removing}) if taken or removing else {}
        for path in taken:
            if path in needed:
                raise self.refusal(path, needed[path])

    def refusal(self, path: str, reason: str) -> OSError:
        subject = "it" if path == self.path else f"that would replace {os.path.basename(path)}, which"
        return FileExistsError(errno.EEXIST, f"{subject} {reason}; write somewhere else", self.name)

    @contextmanager
    def committing(self, lock: str | None = None) -> Iterator[None]:
        """Around the moves, which follow all reading and writing. Writers of one `lock` path take turns."""
        with commit_lock(lock or self.path):
            for file in self.based_on:
                try:
                    file.check_in_place()
                except FormatError:
                    raise FormatError(
                        f"{file.name}: something else changed it meanwhile, and writing would undo that, "
                        "so nothing was written; try again"
                    ) from None
            check_before_commit()
            try:
                yield
            except BaseException:
                if not self.replace:
                    _unlink_all(self._moved_in)
                raise

    def move_in(self, staged: str, place: str) -> None:
        try:
            with errors_naming(self.name):
                if self.replace:
                    os.replace(staged, place)
                else:
                    _rename_unless_taken(staged, place)
        except FileExistsError:
            raise self._appeared(place) from None
        self._moved_in.add(place)

    def move_in_shards(
        self,
        shards: Mapping[str, str],
        head: tuple[str, str],
        stage_interim_head: Callable[[Callable[[str], str]], str],
        *,
        sync: bool,
    ) -> None:
        """Move in shards and the head or index that lists them, each given as its staged and its final path.

        A complete model is there at every moment. If the old shards have the names that the new ones need,
        the new ones first get temporary names too, and an interim head that lists those is moved in.
        `stage_interim_head` writes it, given the function that renames a shard, and returns its path.
        """
        folder, tag = os.path.dirname(head[1]), os.urandom(4).hex()

        def temporary(name: str) -> str:
            stem, suffix = os.path.splitext(name)
            return f"{stem}.{tag}{suffix}"

        def switch(staged_head: str, places: Mapping[str, str], put: Callable[[str, str], None]) -> None:
            for staged, place in places.items():
                put(staged, place)
            if sync:
                sync_folder(folder)
            self.move_in(staged_head, head[1])
            if sync:
                sync_folder(folder)

        names_taken = self.replace and any(map(os.path.lexists, shards.values()))
        interim = {staged: temporary(place) for staged, place in shards.items() if names_taken}
        first_head = stage_interim_head(temporary) if interim else head[0]
        try:
            with errors_naming(self.name):
                if interim:
                    switch(first_head, interim, lambda staged, place: _link(staged, place, sync=sync))
                switch(head[0], shards, self.move_in)
        except BaseException:
            if os.path.lexists(first_head):  # The old model is still the one in place.
                _unlink_all(interim.values() or self._moved_in.intersection(shards.values()))
            raise
        _unlink_all(interim.values())

    def move_in_together(self, files: Mapping[str, str], model: str, *, sync: bool) -> None:
        """Move in the files of `model`, which find each other by name, each by its staged and final path.

        Without a head that lists them, one rename can switch them all only by way of links. Where the file
        system has none, the first file is missing for as long as the others are a mix of old and new.
        """
        taken = [place for place in files.values() if os.path.lexists(place)] if self.replace else []
        with errors_naming(self.name):
            if taken and switch_files(files, model, sync=sync):
                self._moved_in.update(files.values())
                return
            old = [(place, f"{staged}.old") for staged, place in files.items() if place in taken]
            moves, started = [*old, *reversed([*files.items()])], 0
            try:
                for origin, place in moves:
                    started += 1
                    self.move_in(origin, place)
                    if sync and started in (1, len(moves) - 1, len(moves)):
                        sync_folder(os.path.dirname(model))
            except BaseException:
                for origin, place in reversed(moves[:started]):
                    if not os.path.lexists(origin):
                        os.replace(place, origin)
                raise

    def remove(self, paths: Collection[str]) -> None:
        """Remove files of the model that was replaced, but none that was rewritten or that another needs."""
        paths = set(paths) - self._moved_in
        needed = self.needed(paths) if paths else {}
        for path in sorted(paths):
            if path not in needed:
                with suppress(FileNotFoundError), errors_naming(self.name):
                    os.unlink(path)
                    self.removed.append(path)

    def _appeared(self, path: str) -> OSError:
        subject = "it" if path == self.path else os.path.basename(path)
        message = f"{subject} appeared while the model was being written; pass --force to replace it"
        return FileExistsError(errno.EEXIST, message, self.name)


def own_entry(path: str) -> str:
    """The absolute path of a name's directory entry: not that of the file it leads to, if it is a link."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def final_name(name: str) -> str:
    """A shard's name without the tag that `Output.move_in_shards` adds for a while."""
    return _TAG.sub("", name)


def _rename_unless_taken(staged: str, place: str) -> None:
    """Unlike rename, link fails if the name exists."""
    try:
        os.link(staged, place)
    except FileExistsError:
        raise
    except OSError:  # Without hard links, an empty file reserves the name.
        os.close(os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        try:
            os.replace(staged, place)
        except OSError:
            os.unlink(place)
            raise
    else:
        _unlink_all([staged])


def _link(existing: str, place: str, *, sync: bool) -> None:
    try:
        os.link(existing, place)
    except OSError:  # Not every file system has hard links.
        import shutil

        shutil.copy(existing, place)
        if sync:
            with open(place, "rb") as copy:
                sync_file(copy.fileno())


def _unlink_all(paths: Collection[str]) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
