"""apr's exceptions. Wrong arguments raise TypeError or ValueError, and I/O failures raise OSError."""

import errno
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_OUT_OF_MEMORY = (
    "can't allocate memory",  # torch on POSIX
    "not enough memory",  # torch on Windows, and zstd
    "out of memory",  # CUDA and MPS
    "cannot allocate memory",  # ENOMEM
    "bad_alloc",  # any C++
    "failed to allocate",  # llama.cpp
    "failed to map segment",  # the dynamic loader
)


class AprError(Exception):
    """The base of every error that a model or a file can cause."""

    model: str | None = None  # the name of the model at fault, where an evaluation has several


class FormatError(AprError):
    """The input is not such a file, is malformed, or is cut short."""


class ChecksumError(AprError):
    """The bytes do not match their checksum: the file is damaged."""


class SignatureError(AprError):
    """The file is unsigned, signed by an untrusted key, or was altered after signing."""


class DecryptionError(AprError):
    """The key or password is missing or wrong, or the encrypted file was altered."""


class UnsupportedError(AprError):
    """The input may be valid, but needs something that this installation cannot do."""


class LimitError(AprError):
    """A size, count or depth is beyond a documented limit."""


class ModelTypeError(AprError):
    """The file holds another kind of model than the caller expected."""


class QuantizationError(AprError):
    """Values cannot be stored in the requested type."""


class UsageError(ValueError):
    """The caller's arguments are wrong. The command takes any other ValueError for a bug in apr."""


@contextmanager
def located(place: str, only: type[AprError] = AprError) -> Iterator[None]:
    """Prefix the message of any AprError raised in the block with `place`, such as a file's name."""
    try:
        yield
    except only as error:
        if not str(error).startswith(f"{place}: "):
            error.args = (f"{place}: {error}",)
        raise


def check_limit(what: str, found: int, limit: int) -> None:
    """Raise a LimitError if `found` is above `limit`."""
    if found > limit:
        raise LimitError(f"{what} is {found:,}, above the limit of {limit:,}")


def wrong_length(expected: int, found: int) -> FormatError:
    fault = "cut short" if found < expected else "too long"
    return FormatError(
        f"the file is {fault}: expected {expected:,} bytes, found {found:,}. Copy or download it again"
    )


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import in the block into advice on what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra(extra, purpose, str(error.name)) from error


def missing_extra(extra: str, purpose: str, package: str) -> UnsupportedError:
    from apr.installation import command_to_add

    return UnsupportedError(
        f"{purpose} needs {package}, which comes with apr's '{extra}' extra. Run: {command_to_add(extra)}"
    )


def says_out_of_memory(message: str) -> bool:
    """Return whether another library's message reports a failed allocation. Few raise MemoryError."""
    return any(words in message.lower() for words in _OUT_OF_MEMORY)


@contextmanager
def plain_memory_errors() -> Iterator[None]:
    """Turn any exception that a failed allocation caused into a MemoryError, even one that blames a file."""
    earlier = sys.exception()  # The caller may be trying again after a MemoryError, which is then no cause.
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and cause is not earlier:
            if _is_failed_allocation(cause):
                raise MemoryError(*re.findall(r"tried to allocate [\d.]+ \w+", str(cause), re.I)) from error
            cause = cause.__cause__ or cause.__context__
        raise


def _is_failed_allocation(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # Messages of these classes quote names and text from files, which could hold any words.
    quotes_input = isinstance(error, AprError | ValueError | TypeError | LookupError)
    return isinstance(error, MemoryError) or (not quotes_input and says_out_of_memory(str(error)))


def some_of(names: Sequence[str], shown: int = 2) -> str:
    """List the first few names and count the rest, for use in a message."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(repr, names[:shown])) + rest
