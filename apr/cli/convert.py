"""The `apr convert` command."""

from contextlib import closing
from typing import Any, cast

import click

from apr.cli.cluster import connected
from apr.cli.flags import (
    calibration_flags,
    device_flag,
    file_option,
    list_option,
    lora_flag,
    parse_setting,
    threads_flag,
)
from apr.cli.progress import progress_bar
from apr.cli.reading import (
    FILE_OR_URL,
    Reading,
    json_flag,
    password_from_environment,
    prompt_password,
    read_password,
    reading_flags,
)
from apr.cli.reports import show_report
from apr.conversion.convert import convert as run_conversion
from apr.conversion.destination import check_before_opening
from apr.conversion.request import check_request
from apr.conversion.targets import LAYOUTS, format_of
from apr.errors import UsageError
from apr.planning.policy import Policy
from apr.storage.urls import path_or_url
from apr.tensors.options import SaveOptions

_COMPRESSIONS = ("none", "zstd", "zstd-max", "lz4")


@click.command(short_help="Quantize, protect or convert a model.")
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST", type=path_or_url)
@click.option(
    "-q",
    "--quantize",
    metavar="TYPE",
    help="Any of llama-quantize's names: q8_0, q6_k, q5_k_m, q4_k_m, iq4_xs, iq3_m, iq2_m, f16 and so on.",
)
@click.option(
    "--target-size",
    metavar="SIZE",
    help="Choose the types that lose least in a file of this size, such as 200MB or 3.5bpw.",
)
@list_option("--tensor-type", metavar="GLOB=TYPE", help="A type, or 'keep', for some tensors.")
@click.option("--pure", is_flag=True, help="One type for every eligible tensor, with no mix.")
@click.option(
    "--flatten", is_flag=True, help="Quantize convolution kernels too, as rows of all their inputs."
)
@click.option("--strict", is_flag=True, help="Fail if a tensor must fall back to another type.")
@click.option(
    "--imatrix", metavar="FILE", type=FILE_OR_URL, help="llama.cpp's importance matrix (GGUF or .dat)."
)
@calibration_flags
@device_flag
@list_option("--set", "settings", metavar="KEY=JSON", help="Set a GGUF key, or one of your own.")
@lora_flag
@click.option("--base", metavar="SRC", help="If SRC is an adapter: its base, in place of the one it names.")
@click.option("--mmproj", is_flag=True, help="Write a multimodal model's vision projector, as GGUF.")
@click.option("--dtype", metavar="T", help="Cast or dequantize to f32, f16 or bf16.")
@click.option("--compress", "compression", type=click.Choice(_COMPRESSIONS, False), help="The codec.")
@click.option("--layout", type=click.Choice(LAYOUTS, False), help="The layout of an .apr file.")
@file_option("--sign", metavar="KEY", help="Sign with this private key.")
@click.option(
    "--drop-signature", is_flag=True, help="Convert a signed file onto itself, and leave it unsigned."
)
@file_option("--recipient", metavar="PUB", multiple=True, help="Encrypt for this public key. Repeatable.")
@click.option("--encrypt", is_flag=True, help="Encrypt with a password: APR_PASSWORD, or a prompt.")
@file_option("--new-password-file", metavar="FILE", help="Encrypt with the password in this file.")
@click.option("--decrypt", is_flag=True, help="Write an encrypted model without encryption.")
@click.option("--shard-size", metavar="SIZE", help="Write shards of at most this size, such as 2GB.")
@click.option("--cluster", metavar="ADDRESS", help="Have a Dask cluster calibrate, and write the shards.")
@threads_flag
@click.option("--no-sync", is_flag=True, help="Do not wait until the file is on the disk.")
@click.option("--dry-run", is_flag=True, help="Show each tensor's type and the size; write nothing.")
@click.option("--force", is_flag=True, help="Replace DST if it exists.")
@reading_flags
@json_flag
def convert(
    source: str,
    destination: str,
    *,
    reading: Reading,
    tensor_type: tuple[str, ...],
    settings: tuple[str, ...],
    recipient: tuple[str, ...],
    encrypt: bool,
    new_password_file: str | None,
    cluster: str | None,
    no_sync: bool,
    dry_run: bool,
    force: bool,
    as_json: bool,
    **other_flags: Any,
) -> None:
    """Quantize, compress, sign, encrypt or convert a model.

    SRC is an .apr, GGUF, safetensors, PyTorch or .npz file, a Hugging Face folder, hf://owner/name or a
    URL. DST's extension picks the format: .apr, .gguf, .safetensors, or a trailing / for a folder. It
    can be a URL too, such as s3://bucket/model.gguf.
    """
    kind = format_of(destination)
    options = cast(SaveOptions, other_flags)
    options |= {
        "tensor_types": _tensor_types(tensor_type),
        "metadata": dict(map(parse_setting, settings)) or None,
        "recipients": recipient or None,
        "sync": not no_sync,
    }
    Policy.of(options)  # A mistyped option should not wait for a download.
    sharded = kind in ("apr", "gguf") and bool(options.get("shard_size") or cluster)
    check_before_opening(destination, kind, force=force, sharded=sharded, dry_run=dry_run)

    reading = reading.for_headers() if dry_run else reading
    with closing(reading.open(source, needs_key=True)[0]) as opened:
        if new_password_file or (encrypt and not recipient):
            options["password"] = _new_password(new_password_file)
        with connected(cluster) as options["executor"], progress_bar("Converting") as options["progress"]:
            request = check_request(opened, destination, kind, options, dry_run=dry_run, replace=force)
            report = run_conversion(request)
    show_report(report, dry_run=dry_run, as_json=as_json)


def _tensor_types(flags: tuple[str, ...]) -> dict[str, str] | None:
    types: dict[str, str] = {}
    for flag in flags:
        glob, _, name = flag.rpartition("=")
        if not glob:
            raise UsageError(f"--tensor-type takes GLOB=TYPE, such as 'lm_head.*=q8_0', not {flag!r}")
        types.setdefault(glob, name)
    return types or None


def _new_password(path: str | None) -> str:
    if path:
        return read_password(path)
    password = password_from_environment() or prompt_password("New password", twice=True)
    if password is None:
        raise UsageError("--encrypt needs a password: use --new-password-file, APR_PASSWORD or a terminal")
    return password
