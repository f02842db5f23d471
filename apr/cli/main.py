"""The entry point: finding the command, and turning errors into messages and exit codes."""

import gc
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import click

from apr._kernels import backend, backends
from apr.cli.output import say
from apr.constants import VERSION
from apr.errors import AprError

# Each is the function of that name in apr/cli/<name>.py, imported only when it runs.
COMMANDS = ("convert", "inspect", "verify", "diff", "keygen", "sign", "meta", "card")

_BAD_FILE, _WRONG_USAGE, _SIGNALLED = 1, 2, 128
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"apr.cli.{cmd_name}"), cmd_name) if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except AprError as error:
            _fail(str(error), _BAD_FILE)
        except BrokenPipeError:
            raise  # click ends quietly, as a pipe into `head` expects.
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), _BAD_FILE)
        except MemoryError:
            _fail("out of memory", _BAD_FILE)
        except ValueError as error:
            _fail(str(error), _WRONG_USAGE)
        except KeyboardInterrupt:
            _fail("interrupted", _SIGNALLED + signal.SIGINT)


def _fail(message: str, code: int) -> NoReturn:
    say(f"apr: {message}", error=True)
    sys.exit(code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(
    VERSION, message=f"apr %(version)s ({backend()} backend; available: {', '.join(backends())})"
)
def cli() -> None:
    """Quantize ML models, and store them checksummed, signed, encrypted and compressed.

    \b
      apr convert hf://HuggingFaceTB/SmolLM2-135M-Instruct smol.apr -q q4_0
      apr inspect smol.apr

    Exit codes: 0 success, 1 a bad file or a difference, 2 wrong usage.
    """


def main() -> None:
    # No command multiplies matrices, so NumPy's BLAS need not start its threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Unwind, so that temporary files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    # Little here makes cycles, and looking for them is a tenth of a short job, most of it on exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        cli(prog_name="apr")
    finally:
        gc.freeze()
