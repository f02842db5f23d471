"""The flag --set KEY=JSON."""

from typing import Any

import click

from apr.errors import FormatError
from apr.metadata.values import parse_json


def as_utf8(argument: str) -> str:
    """Under an ASCII locale, Python hands over the bytes of other letters as surrogates."""
    return argument.encode(errors="surrogateescape").decode()


def parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = as_utf8(setting).partition("=")
    if not (key and equals):
        raise click.UsageError(f"--set takes KEY=JSON, not {setting!r}")
    try:
        return key, parse_json(text, f"the value of {key}")
    except FormatError as error:
        raise ValueError(f"""{error}. A string needs quotes, as in --set '{key}="text"'""") from None
