"""A user's text as pieces: parts of a plain file, or the documents and chats of a data set."""

import gzip
import hashlib
import io
import itertools
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from typing import Any, BinaryIO

from apr.errors import FormatError, located, needs_extra
from apr.text import refuse_lfs_pointer
from apr.texts.files import ARROW, GZIP, JSON, PARQUET, Text, suffix_of
from apr.texts.records import MAIN_FIELDS, Chat, document, is_message, read_record, unknown_prose

Piece = str | Chat

_READ_SIZE = 1 << 14  # characters
_ROWS_AT_ONCE = 256
_PARQUET_MAGIC = b"PAR1\x15"
_RECORD = re.compile(rf'[\s\[]*\{{\s*(?=").*?"({"|".join(MAIN_FIELDS)})"\s*:', re.IGNORECASE | re.DOTALL)
_BEFORE_FIRST_OBJECT = re.compile(r"\[\s*(?=\{)")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_LONGEST_LITERAL = 16  # A fault this near the end of what has been read may be only a value cut in two.


class TextReader:
    """Reads a file or a list of strings once, so that it may be a pipe, and hashes all that passes."""

    def __init__(self, text: Text) -> None:
        self.hash = hashlib.sha256()
        self.is_plain = True  # It is known once the first piece has come.
        self._text = text

    def pieces(self) -> Generator[Piece, None, None]:
        """Yield the pieces that are not blank."""
        text = self._text
        pieces = self._from_file(text) if isinstance(text, str | os.PathLike) else self._from_strings(text)
        yield from (piece for piece in pieces if (piece.strip() if isinstance(piece, str) else piece))

    def _hashed(self, part: str) -> str:
        if "\0" in part:
            raise FormatError("it has NUL characters, so it is not UTF-8 text; save it as UTF-8")
        self.hash.update(part.encode())
        return part

    def _from_strings(self, strings: Sequence[str]) -> Iterator[Piece]:
        return (self._hashed(document(string)) for string in strings)

    def _from_file(self, path: str | os.PathLike[str]) -> Iterator[Piece]:
        suffix = suffix_of(path)
        with open(path, "rb") as file:
            refuse_lfs_pointer(start := file.peek(), "it")
            if suffix in (PARQUET, ARROW) or start.startswith(_PARQUET_MAGIC):
                yield from self._from_records(_rows(file, is_arrow=suffix == ARROW))
                file.seek(0)
                self.hash = hashlib.file_digest(file, "sha256")
                return
            later = map(self._hashed, _decoded(file, is_gzip=os.fsdecode(path).lower().endswith(GZIP)))
            parts = itertools.chain([first := next(later, "")], later)
            yield from self._from_records(_values(parts)) if suffix in JSON or _RECORD.match(first) else parts

    def _from_records(self, records: Iterator[tuple[str, Any]]) -> Iterator[Piece]:
        """Yield each record's piece. Most of the words must not be in a field that apr does not know."""
        self.is_plain = False
        read, unread = 0, Counter[str]()
        for place, record in records:
            with located(place):
                try:
                    piece = read_record(record)
                except RecursionError:
                    raise FormatError("it is nested too deeply") from None
            if isinstance(piece, Chat):
                piece.place = place
            read += len(piece)
            unread.update(unknown_prose(record, piece if isinstance(piece, Chat) else None))
            yield piece
        for name, size in unread.most_common(1):
            if size > read:
                raise FormatError(
                    f"most of its words are in the field {name!r:.60}, which apr does not read. "
                    'Rename it to "text", "input", "reasoning" or "output", or remove it'
                )


def _decoded(file: BinaryIO, *, is_gzip: bool) -> Iterator[str]:
    """Yield a file's text in parts of equal length, with no byte-order mark and with \\n for line ends."""
    try:
        with io.TextIOWrapper(gzip.GzipFile(fileobj=file) if is_gzip else file, "utf-8-sig") as text:
            yield from iter(lambda: text.read(_READ_SIZE), "")
    except UnicodeDecodeError as error:
        raise FormatError(f"it is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(f"it is not a whole gzip file: {error}") from None


def _values(parts: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Yield the values of JSON Lines, or the items of a JSON array, each with its line. Few are in memory."""
    decoder = json.JSONDecoder()
    text, at, line, in_array, more = "", 0, 1, False, True

    def advance(to: int) -> None:
        nonlocal at, line
        at, line = to, line + text.count("\n", at, to)

    def read_more() -> None:
        """Double what is left, so that a long value is parsed only a few times."""
        nonlocal text, at, more
        new = "".join(itertools.islice(parts, 1 + (len(text) - at) // _READ_SIZE))
        text, at, more = text[at:] + new, 0, bool(new)

    def decode(skipped: int = 0) -> tuple[Any, int]:
        """Return the value that starts so many characters on, and where it ends."""
        while True:
            try:
                return decoder.raw_decode(text, at + skipped)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_LITERAL
                if not (is_cut and more):
                    last = line + text.count("\n", at, error.pos)
                    lines = f"line {line}" if line == last else f"lines {line} to {last}"
                    fault = error.msg.removesuffix(" at")
                    raise FormatError(f"{lines}: it is not valid JSON: {fault}") from None
            except (ValueError, RecursionError) as error:
                raise FormatError(f"line {line}: its JSON cannot be read: {error}") from None
            read_more()

    def starts_chat() -> bool:
        """Tell whether the array here is one of messages, and so is a single record."""
        start = _BEFORE_FIRST_OBJECT.match(text, at)
        return start is not None and is_message(decode(len(start[0]))[0])

    while at < len(text) or more:
        if (gap := _BETWEEN_RECORDS.match(text, at)) and gap.end() > at:
            advance(gap.end())
        elif more and len(text) - at < _READ_SIZE // 2:
            read_more()
        elif text[at] == "]" if in_array else text[at] == "[" and not starts_chat():
            in_array = not in_array
            advance(at + 1)
        else:
            value, end = decode()
            yield f"line {line}", value
            advance(end)
    if in_array:
        raise FormatError("it is cut short: its JSON array never ends")


def _rows(file: BinaryIO, *, is_arrow: bool) -> Iterator[tuple[str, Any]]:
    """Yield the rows of a Parquet file, or of the Arrow stream that `datasets` saves, with their numbers."""
    kind = "Arrow" if is_arrow else "Parquet"
    with needs_extra("data", f"reading {kind}"):
        import pyarrow
        from pyarrow import ipc, parquet

    try:
        if is_arrow:
            batches = ipc.open_stream(file)
        else:
            batches = parquet.ParquetFile(file, pre_buffer=False).iter_batches(
                _ROWS_AT_ONCE, use_threads=False
            )
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise FormatError(f"it cannot be read as {kind}: {error!s:.200}") from error
