"""Reads a Hugging Face model's config and tokenizer files, allowing for the ways that people save them."""

import codecs
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from apr.constants import MAX_HEADER_BLOCK_SIZE
from apr.errors import FormatError, UnsupportedError, check_limit
from apr.metadata.values import parse_json
from apr.tensors.data import Data, in_memory
from apr.text import refuse_lfs_pointer

Shape = TypeVar("Shape")
Item = TypeVar("Item")

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_LARGEST_COUNT = (1 << 31) - 1
_LARGEST_NUMBER = 3e38


class Files:
    """Reads a source's attached files, and records in `used` the paths that were read."""

    def __init__(self, files: Mapping[str, Data]) -> None:
        self.paths = files.keys()
        self.used: set[str] = set()
        self._files = files

    def including(self, more: Mapping[str, Data]) -> "Files":
        """Return a reader of these files and `more`, which records its reads in the same set."""
        files = Files({**self._files, **more})
        files.used = self.used
        return files

    def read(self, path: str) -> bytes:
        check_limit(f"the size of {path}", self._files[path].size, MAX_HEADER_BLOCK_SIZE)
        self.used.add(path)
        data = self._files[path].read()
        refuse_lfs_pointer(data, path)
        return data

    def text(self, path: str) -> str:
        data = self.read(path)
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        try:
            return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError as error:
            raise FormatError(f"{path} must be saved as UTF-8: {error}") from None

    def json(self, path: str, shape: type[Shape]) -> Shape:
        """Parse a JSON file and check it against `shape`. A missing file counts as an empty object."""
        import msgspec

        data = self.read(path) if path in self.paths else b"{}"
        with suppress(msgspec.MsgspecError, UnicodeError, RecursionError):
            return msgspec.json.decode(data, type=shape)  # In one step, a vocabulary takes half the memory.
        try:
            # The conversion is not strict, since some tools save the id 8 as 8.0.
            return msgspec.convert(parse_json(data, path), shape, strict=False)
        except msgspec.ValidationError as error:
            raise FormatError(f"{path} is not as expected: {error}") from None


def as_json(document: Mapping[str, Any]) -> Data:
    """Return a changed config as an attached file."""
    import json

    return in_memory(f"{json.dumps(document, indent=2)}\n".encode())


class Settings:
    """Gives checked access to an object in config.json. Null settings count as absent; `nulls` names them."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        self.values = {
            **(defaults or {}),
            **{name: item for name, item in values.items() if item is not None},
        }
        self.nulls = values.keys() - self.values.keys()

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if value is None:
            raise FormatError(f"{CONFIG} lacks {name!r}")
        if type(value) not in (int, float) or not 0 < value < _LARGEST_NUMBER:
            raise FormatError(f"{CONFIG}: {name!r} must be a positive, finite number, found {value!r:.60}")
        return float(value)

    def count(self, name: str, default: int | None = None) -> int:
        value = self.number(name, default)
        if value != math.floor(value) or value > _LARGEST_COUNT:
            raise FormatError(f"{CONFIG}: {name!r} must be a whole number below 2^31, found {value}")
        return int(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise FormatError(f"{CONFIG}: {name!r} must be true or false, found {value!r:.60}")
        return bool(value)

    def layer_kinds(self, name: str, layers: int, kinds: Mapping[str, Item]) -> list[Item] | None:
        """Return a list of each layer's kind, translated by `kinds`, or None if the setting is absent."""
        listed = self.get(name)
        if listed is None:
            return None
        if not isinstance(listed, list) or len(listed) != layers:
            raise FormatError(f"{CONFIG}: {name!r} must list {layers} layers, found {listed!r:.60}")
        for kind in listed:
            if not isinstance(kind, str) or kind not in kinds:
                raise UnsupportedError(
                    f"{CONFIG}: {name!r} holds {kind!r:.60}, but llama.cpp runs only {', '.join(kinds)} here"
                )
        return [kinds[kind] for kind in listed]

    def section(self, name: str) -> dict[str, Any]:
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise FormatError(f"{CONFIG}: {name!r} must be an object, found {value!r:.60}")
        return value
