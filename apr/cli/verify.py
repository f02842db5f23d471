"""The `apr verify` command."""

import os
from contextlib import closing

import click

from apr.byte_sizes import format_size
from apr.cli.inspect import info_as_json, signature_text
from apr.cli.output import say, say_fields, say_json
from apr.cli.progress import progress_bar
from apr.cli.reading import Reading, json_flag, reading_flags
from apr.storage.urls import path_or_url, public_name
from apr.tensors.info import ModelInfo
from apr.tensors.job import Job
from apr.tensors.verification import verify_model


@click.command(short_help="Check every byte of a model or a release, and who signed it.")
@click.argument("path")
@reading_flags
@json_flag
def verify(path: str, *, reading: Reading, as_json: bool) -> None:
    """Check a model's structure, checksums and signature, and that its scales are finite.

    In a GGUF file every float must be finite too, as with llama.cpp's --check-tensors.
    Only --trust proves who signed it. An encrypted model needs no key, but with one it is also decoded.

    A release's folder is checked against its SHA256SUMS, and with --trust it may hold no other file.
    """
    click.get_current_context().obj.details["name"] = public_name(path)
    info = _verified(path_or_url(path), reading)
    if as_json:
        details = info_as_json(info)
        del details["metadata"], details["tensors"]
        say_json({"ok": True, **details, "decoded": not info.locked})
        return
    say(f"{info.name}: OK")
    values = " and values were" if info.format == "gguf" else " was"
    unchecked = f"{info.format} has none, so only its structure{values} checked"
    fields = [("Checksums", f"all match, over {format_size(info.size)}" if info.checksummed else unchecked)]
    if info.header or info.trusted:
        fields.append(("Signature", signature_text(info)))
    elif info.format == "release":
        fields.append(("Signature", "not checked, since no key was given with --trust"))
    if info.encryption:
        outcome = "not decrypted, since no key was given" if info.locked else "everything decrypts"
        fields.append(("Encryption", f"{info.encryption}; {outcome}"))
    say_fields(fields)


def _verified(path: str, reading: Reading) -> ModelInfo:
    if os.path.isdir(path):
        from apr.releases.checksums import is_checked_as_release, verify_release

        if is_checked_as_release(path, reading.access):
            with progress_bar("Verifying") as progress:
                return verify_release(path, reading.access, Job(progress=progress))
    with (
        closing(reading.open(path, needs_key=False, key_is_optional=True)[0]) as source,
        progress_bar("Verifying") as progress,
    ):
        verify_model(source, Job(progress=progress))
        return source.info()
