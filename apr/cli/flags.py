"""The flags that several commands have, such as --threads and --set KEY=JSON."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from apr.cli.reading import EXISTING_FILE, EXISTING_TEXT, Command
from apr.errors import FormatError, UsageError, located
from apr.metadata.values import parse_json
from apr.planning.effort import EFFORTS
from apr.tensors.team import DEVICES
from apr.text import decode_text

file_option = partial(click.option, type=EXISTING_FILE)
text_option = partial(click.option, "--text", metavar="TEXT", type=EXISTING_TEXT)
count_option = partial(click.option, metavar="N", type=click.IntRange(1))
threads_flag = count_option("--threads", help="By default, one for each usable CPU.")
device_flag = click.option(
    "--device",
    type=click.Choice(DEVICES, False),
    help="Where torch runs the model; by default cuda, if there is one.",
)


_NO_TEXT = "\0"  # No argument can hold this.


def _calibration_texts(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> Any:
    """Turn the flag's values into the `calibration` option, in which True stands for the model's own text."""
    texts = [value == _NO_TEXT or Path(str(EXISTING_TEXT(value, option, context))) for value in values]
    return texts or None


def calibration_flags(command: Command) -> Command:
    calibrate = click.option(
        "--calibrate",
        "calibration",
        metavar="[TEXT]",
        is_flag=False,
        flag_value=_NO_TEXT,
        multiple=True,
        callback=_calibration_texts,
        help="Round better, on a text that the model writes, or on this file or folder. Repeat it to mix.",
    )
    effort = click.option(
        "--effort", type=click.Choice(tuple(EFFORTS), False), help="Time for quality; by default normal."
    )
    tokens = count_option("--calibration-tokens", help="Use at most this many, whatever the effort.")
    return calibrate(effort(tokens(command)))


def list_option(*names: str, metavar: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, metavar=metavar, multiple=True, help=f"{help} Repeatable.")


def _adapter(flag: str) -> tuple[str, float]:
    """Parse ADAPTER[:SCALE]. A colon that no number follows is part of the name, as in hf://owner/name."""
    path, _, scale = flag.rpartition(":")
    with suppress(ValueError):
        if path and not os.path.exists(flag):
            return path, float(scale)
    return flag, 1


lora_flag = click.option(
    "--lora",
    metavar="ADAPTER[:SCALE]",
    multiple=True,
    callback=lambda _context, _option, flags: list(map(_adapter, flags)) or None,
    help="Merge a LoRA adapter's folder. Repeatable.",
)


def as_utf8(argument: str) -> str:
    """Decode an argument as UTF-8. Under an ASCII locale, Python gives other letters as surrogates."""
    return argument.encode(errors="surrogateescape").decode()


def parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = as_utf8(setting).partition("=")
    if not (key and equals):
        raise click.UsageError(f"--set takes KEY=JSON, not {setting!r}")
    try:
        return key, parse_json(text, f"the value of {key}")
    except FormatError as error:
        raise UsageError(f"""{error}. A string needs quotes, as in --set '{key}="text"'""") from None


def read_setting(setting: str) -> tuple[str, str]:
    key, _, path = setting.partition("=")
    if not (key and path):
        raise click.UsageError(f"--set-file takes KEY=PATH, not {setting!r}")
    with located(path):
        return as_utf8(key), decode_text(Path(path).read_bytes(), "its text")
