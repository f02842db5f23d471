"""The one path from any source to any format. Every stage is lazy: no weight is read before the last."""

import time

from apr.checkpoints.wrappers import unwrap_checkpoint
from apr.conversion.adapters import apply_adapters, open_adapters
from apr.conversion.advice import check_importance, warnings_of
from apr.conversion.calibrate import calibrated
from apr.conversion.describe import describe_model
from apr.conversion.destination import ModelOutput, removal_notes
from apr.conversion.encode import encode
from apr.conversion.labels import label_types
from apr.conversion.report import Report, tensor_reports
from apr.conversion.targets import choose_target
from apr.conversion.unpacking import unpack_for, unpacking_notes, with_scale_tensors
from apr.errors import DecryptionError, LimitError, located
from apr.mapping import map_tensors
from apr.planning.plan import plan_types
from apr.planning.policy import Policy
from apr.storage.sinks import Sink
from apr.storage.watch import watching
from apr.tensors.job import Job, Progress
from apr.tensors.options import SaveOptions, check_keywords, given
from apr.tensors.source import Source
from apr.tensors.target import Target


@watching()
def convert_source(
    source: Source,
    destination: str | Sink,
    kind: str,
    options: SaveOptions,
    *,
    dry_run: bool = False,
    replace: bool = True,
    policy: Policy | None = None,
    on_layer: Progress | None = None,
) -> Report:
    """Write an opened `source` in the format that `targets.format_of` gave.

    Unless it may `replace`, a file at the destination is an error, even one that appears meanwhile.
    Calibration counts its layers to `on_layer`, or else to the options' `progress`.
    """
    started = time.perf_counter()
    check_keywords(options, SaveOptions)
    job, policy = Job(options.get("threads"), options.get("progress")), policy or Policy.of(options)
    target = choose_target(source, kind, destination if isinstance(destination, str) else "<bytes>", options)
    adapters = open_adapters(source, target.naming, options, policy)
    output = (
        ModelOutput(destination, kind, source, replace, adapters.inputs)
        if isinstance(destination, str)
        else destination
    )
    source.watch()
    policy.check_storable(target.types)
    source = _with_protection_checked(source, target, decrypt="decrypt" in given(options))
    decoded_size, mmproj = _decoded_size(source, target), "mmproj" in given(options)

    with located(source.name):
        adapted = apply_adapters(unwrap_checkpoint(source, target.naming), adapters, policy)
        described = describe_model(adapted, options)
        described = policy.mark_exact(unpack_for(described, target.naming, policy))
        mapped = map_tensors(
            described, target.naming, quantizing=policy.quantizes, casting=bool(policy.cast), mmproj=mmproj
        )
        mapped = target.prepare(with_scale_tensors(mapped))
        plan = plan_types(mapped, policy, target.storable(mapped))
        importance = policy.importance(mapped)
        unguided = check_importance(mapped, plan, policy, importance, demand=not dry_run)
        encoded = encode(mapped, plan, importance)
        encoded = label_types(encoded, mapped, target.naming, policy, importance)
    if source.envelope.signed and target.options.protection.signer and not dry_run:
        source.verify(Job(job.threads))  # Or the new signature would vouch for an alteration.
    layer_job = Job(job.threads, on_layer or options.get("progress"))
    with (
        calibrated(encoded, mapped, described, policy, target, destination, layer_job, dry_run) as encoded,
        located(target.destination_name, only=LimitError),
    ):
        size = target.size(encoded) if dry_run else target.write(encoded, output, job)

    rows = tensor_reports(mapped.tensors, encoded.tensors, plan, keeps_aliases=target.keeps_aliases)
    return Report(
        source=source.name,
        destination=target.destination_name,
        source_size=source.size or decoded_size,
        size=size,
        seconds=0 if dry_run else time.perf_counter() - started,
        tensors=tuple(rows),
        notes=(*encoded.notes, *unpacking_notes(rows, mapped.tensors), *removal_notes(output)),
        warnings=(*unguided, *warnings_of(rows, policy, described.tensors, mapped.tensors)),
    )


def _with_protection_checked(source: Source, target: Target, *, decrypt: bool) -> Source:
    """Refuse to drop encryption unasked, and note a signature that does not carry over."""
    protection = target.options.protection
    if protection.encrypts and decrypt:
        raise ValueError("decrypt contradicts a new password or recipients")
    if source.envelope.encrypted and not protection.encrypts and not decrypt:
        raise DecryptionError(
            f"{source.name}: it is encrypted, and the output would not be. Give a new password or "
            "recipients, or ask for that with --decrypt (decrypt=True)"
        )
    if source.envelope.signed and not protection.signer:
        signer = source.envelope.signer
        return source.noting(f"the signature by {signer} was left behind; the output is not signed")
    return source


def _decoded_size(source: Source, target: Target) -> int:
    """The bytes that the conversion will read. It is an error if the source does not allow that many."""
    copies = [] if target.keeps_aliases else [t.data for t in source.tensors.values() if t.alias]
    size = sum(data.size for data in (*source.contents(), *copies))
    source.allow_decoding(size)
    return size
