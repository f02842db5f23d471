"""Replacing a model of several files, so that a reader or a crash finds the old model or the new one.

A model is opened by its first file: a head, an index, or the first part. So the other files move in before
it. If they need names that the old model uses, a bridge first takes the old model out of their way:

- If the model has a head, an interim head lists the new files under temporary names.
- If it has none, every name becomes a symbolic link to its new file.
- Without links, as on Windows, the old files are set aside, and no model loads meanwhile.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from apr.storage import system
from apr.storage.locks import hidden_path
from apr.storage.output import Output, unlink_all
from apr.storage.paths import own_entry
from apr.storage.staging import errors_naming

StageHead = Callable[[Callable[[str], str]], str]
"""Writes a head that lists the shards under the names that its argument gives them, and returns its path."""

_Moves = Mapping[str, str]  # from each staged path to its final one, the first file first
_Flush = Callable[[str], None]

# A file with this tag is removed as a leftover, so it must differ from a user's, such as a date.
_TAG = re.compile(r"\.interim-[0-9a-f]{8}(?=(\.[^.]*)?$)")
_SWITCH, _OLD, _NEW, _CURRENT = "switch", "old", "new", "current"


def switch_files(output: Output, moves: _Moves, *, sync: bool, stage_head: StageHead | None = None) -> None:
    """Move a model's staged files to their places in one folder. The caller holds the commit lock.

    Pass `stage_head` if the first file lists the others.
    """
    (staged_first, first), *others = moves.items()
    folder = os.path.dirname(first)
    flush: _Flush = system.sync_folder if sync else lambda _: None

    def are_taken(places: Iterable[str]) -> bool:
        return output.replace and any(map(os.path.lexists, places))

    with errors_naming(output.name), ExitStack() as bridge:
        if stage_head:
            if are_taken(place for _, place in others):
                bridge.enter_context(_interim_head(output, moves, stage_head, flush, sync=sync))
        elif others and are_taken(moves.values()):
            links = _links(moves, own_entry(output.name), flush, sync=sync)
            if not (system.HAS_SYMLINKS and bridge.enter_context(links)):
                bridge.enter_context(_set_aside(moves, flush))
        additions = {staged: place for staged, place in moves.items() if not os.path.lexists(place)}
        try:
            for staged, place in others:
                output.move_in(staged, place)
            if others:
                flush(folder)
            output.move_in(staged_first, first)
            flush(folder)
        except BaseException:
            # Take back what was added, unless the first file has replaced another and so needs it.
            if staged_first in additions or os.path.lexists(staged_first):
                for staged, place in additions.items():
                    if not os.path.lexists(staged):
                        system.replace(place, staged)
            raise


def final_name(name: str) -> str:
    """Return a shard's name without the tag that it has while an interim head lists it."""
    return _TAG.sub("", name)


@contextmanager
def _interim_head(
    output: Output, moves: _Moves, stage_head: StageHead, flush: _Flush, *, sync: bool
) -> Iterator[None]:
    """Switch to the new model under temporary names. After a failure they stay, since the head lists them."""
    (staged_first, head), *shards = moves.items()
    tag = f"interim-{os.urandom(4).hex()}"

    def tagged(name: str) -> str:
        stem, suffix = os.path.splitext(name)
        return f"{stem}.{tag}{suffix}"

    staged_head, temporary = stage_head(tagged), [tagged(place) for _, place in shards]
    try:
        system.inherit_access(staged_head, system.permissions_of(staged_first))
        for staged, place in shards:
            _link_or_copy(staged, tagged(place), sync=sync)
        flush(os.path.dirname(head))
        output.move_in(staged_head, head)
    except BaseException:
        if os.path.lexists(staged_head):  # The old model is still the one in place.
            unlink_all(temporary)
        raise
    flush(os.path.dirname(head))
    yield
    unlink_all(temporary)


def _link_or_copy(existing: str, place: str, *, sync: bool) -> None:
    try:
        os.link(existing, place)
    except OSError:  # Not every file system has hard links.
        import shutil

        with open(existing, "rb") as original, open(place, "xb") as copy:
            system.inherit_access(place, system.permissions_of(existing))
            shutil.copyfileobj(original, copy)
            copy.flush()
            if sync:
                system.sync_file(copy.fileno())


@contextmanager
def _links(moves: _Moves, model: str, flush: _Flush, *, sync: bool) -> Iterator[bool]:
    """Switch to the new model by links. Yield False, with nothing changed, if the file system has none.

    A hidden folder gets the old files, the new ones, and a link `current` to the old. Each name becomes a
    link through `current`, so that one rename of `current` switches them all.
    """
    switch = hidden_path(model, _SWITCH)
    old, new, current = (os.path.join(switch, name) for name in (_OLD, _NEW, _CURRENT))

    def point(place: str, target: str) -> None:
        os.symlink(target, temporary := os.path.join(switch, "link"))
        os.replace(temporary, place)

    try:
        for folder in (switch, old, new):
            os.mkdir(folder)
        try:
            os.symlink(_OLD, current)
            for staged, place in moves.items():
                os.link(staged, os.path.join(new, os.path.basename(place)))
                if os.path.exists(place):
                    os.link(os.path.realpath(place), os.path.join(old, os.path.basename(place)))
        except OSError:
            linked = False
        else:
            linked = True
            for folder in (old, new, switch, os.path.dirname(model)):
                flush(folder)
            for place in moves.values():
                point(place, _link_target(switch, os.path.basename(place)))
            flush(os.path.dirname(model))
            point(current, _NEW)
            flush(switch)
        yield linked
    finally:
        finish_switch(model, sync=sync)


def finish_switch(model: str, *, sync: bool) -> None:
    """Clean up after a switch by links, even a killed one: turn the links back into the files they name."""
    switch, folder = hidden_path(model, _SWITCH), os.path.dirname(model)
    if not os.path.isdir(switch):
        return
    import shutil

    for name in os.listdir(folder):
        place, target = os.path.join(folder, name), _link_target(switch, name)
        if os.path.islink(place) and os.readlink(place) == target:
            if os.path.exists(place):
                os.replace(os.path.join(folder, target), place)
            else:  # The old model lacked this file.
                os.unlink(place)
    if sync:
        system.sync_folder(folder)
    shutil.rmtree(switch)


def _link_target(switch: str, name: str) -> str:
    return os.path.join(os.path.basename(switch), _CURRENT, name)


@contextmanager
def _set_aside(moves: _Moves, flush: _Flush) -> Iterator[None]:
    """Move the old files into the staging folder, the first one first, and back again after a failure."""
    staged_first = next(iter(moves))
    aside = {place: f"{staged}.old" for staged, place in moves.items() if os.path.lexists(place)}
    try:
        for number, (place, hidden) in enumerate(aside.items()):
            system.replace(place, hidden)
            if number == 0:
                flush(os.path.dirname(place))
        yield
    except BaseException:
        if os.path.lexists(staged_first):
            for place, hidden in reversed(aside.items()):
                if os.path.lexists(hidden):
                    system.replace(hidden, place)
        raise
