"""The entry point: setting up the process, and finding the command."""

import gc
import os
import signal
import sys
from importlib import import_module
from itertools import takewhile
from typing import Any

import click

from apr.cli.failures import SIGNALLED, Failures
from apr.cli.output import say
from apr.cli.streams import prepare_streams
from apr.constants import VERSION
from apr.errors import UnsupportedError, UsageError
from apr.storage.system import ENDING_SIGNALS

# Each command is the function of that name in apr/cli/<name>.py, imported only when it runs.
COMMANDS = (
    *("convert", "release", "quantize", "eval", "imatrix"),
    *("inspect", "verify", "diff", "meta", "card", "keygen", "sign", "exec"),
)

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"apr.cli.{cmd_name}"), cmd_name) if cmd_name in COMMANDS else None

    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        # The flag is looked for here, since a usage error stops click before it has parsed it.
        failures = Failures(as_json="--json" in takewhile(lambda arg: arg != "--", args), arguments=[*args])
        with failures.reported():
            try:
                import_module("apr._kernels")
            except UnsupportedError as error:  # a wrong APR_BACKEND
                raise UsageError(str(error)) from None
            return super().make_context(info_name, args, parent, obj=failures, **extra)

    def invoke(self, ctx: click.Context) -> object:
        with ctx.obj.reported():
            return super().invoke(ctx)


def _version(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        from apr._kernels import backend, backends

        say(f"apr {VERSION} ({backend()} backend; available: {', '.join(backends())})")
        ctx.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--version", is_flag=True, expose_value=False, callback=_version, help="Show the version.")
def cli() -> None:
    """Quantize ML models, and store them checksummed, signed, encrypted and compressed.

    \b
      apr convert hf://owner/name best.gguf --target-size 100MB --calibrate
      apr convert hf://owner/name quick.gguf -q q4_k_m
      apr release hf://owner/name out

    Exit codes: 0 success, 1 a bad file or a difference, 2 wrong usage, 3 a model above its --max-kl.
    """


def _exit_on_signal(number: int, _: object) -> None:
    """Unwind, so that temporary files are removed. A closing terminal can send a second signal meanwhile."""
    if not isinstance(sys.exception(), SystemExit):
        sys.exit(SIGNALLED + number)


def main() -> None:
    prepare_streams()
    # No command multiplies matrices in NumPy, so its BLAS need not start its threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Its advice is for programmers.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _exit_on_signal)
    # Few objects form cycles, and garbage collection would take a tenth of a short job, mostly on exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        # On Windows, click would expand wildcards and variables even in quoted text, such as that of --set.
        cli(prog_name="apr", windows_expand_args=False)
    finally:
        gc.freeze()
