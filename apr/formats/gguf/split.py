"""A model that llama-gguf-split has spread over several files."""

import os
from collections.abc import Iterator

from apr.constants import MAX_SHARDS
from apr.errors import FormatError, check_limit, located
from apr.formats.gguf.header import Contents, read_contents
from apr.formats.gguf.values import lookup
from apr.storage.base import Storage
from apr.tensors.shards import ShardName, shard_name

_NUMBER, SPLIT_COUNT, _TENSORS = "split.no", "split.count", "split.tensors.count"


def join_splits(opened: Storage, contents: Contents, storages: list[Storage]) -> Contents:
    """The whole model that `contents` is a part of. Each of its files is added to `storages`, in order."""
    count = lookup(contents.keys, SPLIT_COUNT, int, 1)
    if count <= 1:
        storages.append(opened)
        return contents
    check_limit("the number of split files", count, MAX_SHARDS)
    keys, tensors = Contents({}, {})
    for number, storage in enumerate(_files(opened, count)):
        storages.append(storage)
        with located(storage.name):
            part = contents if storage is opened else read_contents(storage)
            found = lookup(part.keys, _NUMBER, int) + 1, lookup(part.keys, SPLIT_COUNT, int)
            if found != (number + 1, count):
                raise FormatError(f"expected part {number + 1} of {count}, found {found[0]} of {found[1]}")
            if twice := part.tensors.keys() & tensors.keys():
                raise FormatError(f"the tensor {min(twice)!r} is in an earlier part too")
        keys = keys or part.keys
        tensors |= part.tensors
    expected = lookup(keys, _TENSORS, int, len(tensors))
    if expected != len(tensors):
        raise FormatError(f"its {count} parts should hold {expected:,} tensors, found {len(tensors):,}")
    return Contents(
        {name: keys[name] for name in keys if name not in (_NUMBER, SPLIT_COUNT, _TENSORS)}, tensors
    )


def _files(opened: Storage, count: int) -> Iterator[Storage]:
    name = os.path.basename(opened.name)
    if opened.name.startswith(("http://", "https://")):
        from urllib.parse import unquote

        name = unquote(name)
    part = ShardName.parse(name)
    if part is None or (part.total, part.suffix) != (count, ".gguf") or not 1 <= part.number <= count:
        raise FormatError(
            f"it is one of {count} parts, and the others are found by name: "
            f"open it by a path that ends like {shard_name('NAME.gguf', 1, count)}"
        )
    for number in range(1, count + 1):
        name = part.sibling(number)
        try:
            yield opened if number == part.number else opened.sibling(name)
        except FileNotFoundError:
            raise FormatError(
                f"part {number} of {count}, {name!r}, is missing; put it beside this one"
            ) from None
