"""Detects a file's format from its first bytes."""

from collections.abc import Callable
from importlib import import_module

from apr.constants import HEADER_SIZE, MAGIC, PLAIN_VERSION
from apr.errors import FormatError, UnsupportedError
from apr.storage.base import Storage
from apr.tensors.options import Access
from apr.tensors.source import Source
from apr.text import refuse_lfs_pointer

Opener = Callable[[Storage, Access], Source]

_START_SIZE = 64

# Each format is imported only when a file has it.
_OPENERS = {
    "streamed": "apr.container.streamed:open_streamed",
    "plain": "apr.container.plain:open_plain",
    "apr1": "apr.formats.aprender.apr1:open_apr1",
    "v2": "apr.formats.aprender.v2.reading:open_v2",
    "gguf": "apr.formats.gguf:open_gguf",
    "safetensors": "apr.formats.huggingface.safetensors:open_safetensors",
    "zip": "apr.formats.npz:open_zip",
    "pytorch": "apr.formats.huggingface.pytorch:open_checkpoint",
}

_UNREADABLE = {
    b"\x89HDF": "HDF5",
    b"\x93NUMPY": "a single NumPy array",
    b"\x1f\x8b": "a gzip archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"lmgg": "GGML, which came before GGUF",
    b"fmgg": "GGML, which came before GGUF",
    b"tjgg": "GGML, which came before GGUF",
    b"\x80\x04": "a Python pickle, which could run code",
    b"\x80\x05": "a Python pickle, which could run code",
}
_READABLE = "apr reads .apr, GGUF, safetensors, PyTorch checkpoints, .npz and Hugging Face folders"
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_OLD_CHECKPOINT = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


def opener_of(storage: Storage, access: Access) -> Opener:
    kind = _kind_of(storage.read(0, min(storage.size, _START_SIZE)), storage.name)
    if kind not in ("streamed", "plain"):
        # No other format can be signed or encrypted. If that is required, refuse it before parsing it.
        access.keys.check_unprotected()
    module, function = _OPENERS[kind].split(":")
    opener: Opener = getattr(import_module(module), function)
    return opener


def lacks_header(storage: Storage) -> bool:
    """Tell whether a file is a PyTorch checkpoint or an .npz archive, which no single header describes."""
    start = storage.read(0, min(storage.size, _START_SIZE))
    return start.startswith(_ZIP) or _is_old_checkpoint(start)


def _is_old_checkpoint(start: bytes) -> bool:
    return start[:1] == b"\x80" and _OLD_CHECKPOINT in start


def _kind_of(start: bytes, name: str) -> str:
    if start.startswith((b"APR2\2\0", b"APRN\2\0")):  # Early v2, unless its header's CRC32 says otherwise.
        from apr.formats.aprender.v2.header import has_good_crc

        if has_good_crc(start):
            return "v2"
    if start.startswith((b"APR1", b"APR2")):
        return "apr1"
    if start.startswith(b"APR\0"):
        return "v2"
    if start.startswith(MAGIC):
        return "plain" if tuple(start[4:6]) == PLAIN_VERSION else "streamed"
    if start.startswith(b"GGUF"):
        return "gguf"
    if start.startswith(_ZIP):
        return "zip"
    if _is_old_checkpoint(start):
        return "pytorch"
    if start[8:].lstrip(b" \t\r\n").startswith(b"{") and b"\0" in start[:8]:
        return "safetensors"
    refuse_lfs_pointer(start, "it")
    raise _refusal(start, name)


def _refusal(start: bytes, name: str) -> Exception:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return FormatError(
            f"the file is empty: expected at least {HEADER_SIZE} bytes, found 0. Copy or download it again"
        )
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return FormatError("it is an HTML page, not a model; download the file itself, not the page about it")
    if text.startswith(b"{"):
        return FormatError("it is JSON, not a model; to read a Hugging Face model, name its folder")
    for magic, kind in _UNREADABLE.items():
        if start.startswith(magic):
            return UnsupportedError(f"it is {kind}; {_READABLE}")
    if name.endswith(".onnx"):
        return UnsupportedError(f"it is an ONNX model; {_READABLE}")
    if len(start) < HEADER_SIZE:
        return FormatError(
            f"it is not a model, or is cut short: expected at least {HEADER_SIZE} bytes, found {len(start)}"
        )
    return FormatError(
        f"it is not a model file, or its header is damaged: it starts with {start[:8]!r}; {_READABLE}"
    )
