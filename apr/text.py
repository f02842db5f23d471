"""Text files, such as a README or a key: UTF-8 with any line ends, and no other encoding."""

import io

from apr.errors import FormatError


def decode_text(data: bytes, what: str) -> str:
    """The text without its byte-order mark, and with "\\n" for every line end."""
    try:
        if b"\0" not in data:  # UTF-16 can be valid UTF-8, but is then full of NUL characters.
            return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        pass
    raise FormatError(f"{what} is not UTF-8 text; save it as UTF-8")
