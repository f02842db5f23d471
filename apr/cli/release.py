"""The `apr release` command."""

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import click
import msgspec

from apr.byte_sizes import format_size
from apr.cli.cluster import connected
from apr.cli.eval import evaluation_as_json
from apr.cli.flags import (
    calibration_flags,
    count_option,
    device_flag,
    file_option,
    list_option,
    lora_flag,
    text_option,
    threads_flag,
)
from apr.cli.gate import above_limit, exit_if_failed, max_kl_flag, verdict_as_json
from apr.cli.output import printable, say, say_json, say_table
from apr.cli.progress import progress_bar
from apr.cli.reading import Reading, json_flag, reading_flags
from apr.conversion.report import format_duration
from apr.releases.choice import beaten_by, recommended
from apr.releases.commands import upload_command
from apr.releases.figures import figures
from apr.releases.ladder import Ladder
from apr.releases.listing import Listed
from apr.releases.making import Outcome, make_release
from apr.releases.rehearsal import Rehearsal, rehearse
from apr.releases.remote import release_place
from apr.releases.settings import FORMATS, ReleaseSettings
from apr.storage.urls import is_url, path_or_url
from apr.tensors.job import Job


@click.command(short_help="Make many files of a model, and a card for the Hub.")
@click.argument("source", metavar="SRC")
@click.argument("folder", metavar="DIR", type=path_or_url)
@click.option("-q", "--quantize", metavar="TYPES", multiple=True, help="Recipes, such as q8_0,q4_k_m,iq3_m.")
@list_option("--target-size", metavar="SIZE", help="Such as 200MB or 3.5bpw.")
@calibration_flags
@file_option("--imatrix", metavar="FILE", help="Round by this importance matrix, in place of calibrating.")
@lora_flag
@click.option(
    "--name", metavar="[OWNER/]NAME", help="The model's name, and the account that will publish it."
)
@text_option(help="Measure the files on this text, and not on the model's own.")
@count_option("--tokens", help="Measure the files, on at most this many.")
@max_kl_flag
@click.option("--format", type=click.Choice(FORMATS, False), default="gguf", help="By default gguf.")
@click.option("--shard-size", metavar="SIZE", help="Write files in parts of at most this size, such as 48GB.")
@file_option("--sign", metavar="KEY", help="Sign SHA256SUMS, and each .apr file, with this private key.")
@click.option("--dry-run", is_flag=True, help="Show the files, their sizes and the time; write nothing.")
@click.option("--force", is_flag=True, help="Replace valid files that differ, and unlist another source's.")
@device_flag
@click.option("--cluster", metavar="ADDRESS", help="Have a Dask cluster make and measure the files.")
@threads_flag
@click.option("--no-sync", is_flag=True, help="Do not wait until the files are on the disk.")
@reading_flags
@json_flag
def release(
    source: str,
    folder: str,
    *,
    reading: Reading,
    cluster: str | None,
    threads: int | None,
    no_sync: bool,
    dry_run: bool,
    as_json: bool,
    **other_flags: Any,
) -> None:
    """Write SRC into DIR in each recipe and size, with SHA256SUMS and a README.md for the Hub.

    Without -q or --target-size, the model's size decides the recipes. The files share their work, and are
    added to those that DIR has. After a stop, the same command goes on from what is finished.

    \b
      apr release hf://owner/name out --calibrate --sign me.key
      apr release hf://owner/name out -q q8_0,q4_k_m --target-size 200MB
    """
    settings = ReleaseSettings(sync=not no_sync, **other_flags)
    if dry_run and not (is_url(folder) or os.path.exists(folder)):
        reading = reading.for_headers()  # Only files that are there must be compared with the weights.
    with (
        release_place(folder, shared=bool(cluster), dry_run=dry_run) as place,
        closing(reading.open(source, needs_key=True)[0]) as opened,
        connected(cluster) as executor,
        progress_bar("Working", in_bytes=False) as progress,
    ):
        job = Job(threads, progress)
        ladder = Ladder(opened, source, place.path, settings, job, executor, dry_run=dry_run)
        result = rehearse(ladder) if dry_run else make_release(ladder, lambda step: say(step, error=True))
        if isinstance(result, Outcome) and not (failed := _failing(result, settings)):
            result = result._replace(paths=place.publish(result.paths, opened, job))
    if isinstance(result, Rehearsal):
        _show_rehearsal(result, as_json=as_json)
        return
    upload = None
    if not (failed or is_url(folder)):
        upload = upload_command(folder, result.pages.repository, result.pages.files, result.strays)
    if as_json:
        say_json(_as_json(result, settings, failed) | {"upload": upload})
    else:
        _show(place.path if failed else place.name, result, settings, upload)
    exit_if_failed(failed, settings.max_kl)


def _failing(outcome: Outcome, settings: ReleaseSettings) -> dict[str, float]:
    """Return the files that fail --max-kl. Only those of this run's format were measured on its text."""
    models = (model for model in outcome.models if model.order.format == settings.format)
    return above_limit((model.measurement.own for model in models if model.measurement), settings.max_kl)


def _as_json(outcome: Outcome, settings: ReleaseSettings, failed: Mapping[str, float]) -> dict[str, object]:
    def described(model: Listed) -> dict[str, object]:
        found, better = model.measurement, beaten_by(model, outcome.models)
        return {
            "name": model.path,
            "label": model.order.label,
            "files": list(model.files),
            "size": model.size,
            "bits_per_weight": model.bits_per_weight,
            "calibrated": model.calibrated,
            "edited": model.edited,
            "beaten_by": better and better.path,
            "evaluation": found and evaluation_as_json(found.own),
            "plain": found and found.plain and evaluation_as_json(found.plain),
        }

    return {
        **verdict_as_json(failed, settings.max_kl),
        "files": outcome.paths,
        "contents": msgspec.to_builtins(outcome.pages.files),
        "models": list(map(described, outcome.models)),
        "recommended": recommended(outcome.models).path,
        "signer": settings.signer and settings.signer.public_key.fingerprint,
        "notes": outcome.notes,
        "warnings": outcome.warnings,
    }


def _show(folder: str, outcome: Outcome, settings: ReleaseSettings, upload: str | None) -> None:
    def name(model: Listed) -> str:
        better = beaten_by(model, outcome.models)
        return f"{model.path} (beaten by {better.order.label})" if better else model.path

    columns = figures(outcome.models, "+/-")
    rows = zip(*columns.values(), map(name, outcome.models), strict=True)
    say_table([*columns, "File"], rows, ">" * len(columns))
    signed = f", signed by {settings.signer.public_key.fingerprint}" if settings.signer else ""
    say(f"{folder}: {len(outcome.paths)} files{signed}")
    for kind, lines in (("note", outcome.notes), ("warning", outcome.warnings)):
        for line in lines:
            say(f"{kind}: {line}")
    if upload:
        say("To upload it:")
        print(printable(upload))  # It is not wrapped, so that it can be copied.


def _show_rehearsal(rehearsal: Rehearsal, *, as_json: bool) -> None:
    files, estimate, notes = rehearsal
    if as_json:
        say_json(
            {"planned": [file._asdict() for file in files], "estimate": estimate._asdict(), "notes": notes}
        )
        return
    rows = (
        ("-" if size is None else format_size(size), f"{name} (there already)" if kept else name)
        for name, size, kept in files
    )
    say_table(("Size", "File"), rows, ">")
    for note in notes:
        say(f"note: {note}")
    if new := [file.size or 0 for file in files if not file.kept]:
        size, memory, disk = map(format_size, (sum(new), estimate.memory, estimate.disk))
        room = f"{memory} of memory and up to {disk} of temporary files"
        say(f"Making {size} would take about {format_duration(estimate.seconds)}, with {room}.")
    say("Nothing was written.")
