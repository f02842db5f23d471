"""The one path from any source to any format. Only calibration reads weights before the last stage."""

import time

from apr.checkpoints.wrappers import unwrap_checkpoint
from apr.conversion.adapters import apply_adapters
from apr.conversion.advice import check_importance, warnings_of
from apr.conversion.calibrate import calibrated
from apr.conversion.describe import describe_model
from apr.conversion.destination import removal_notes
from apr.conversion.encode import encode
from apr.conversion.labels import label_types
from apr.conversion.report import Report, tensor_reports
from apr.conversion.request import Request, check_request
from apr.conversion.unpacking import unpack_for, unpacking_notes, with_scale_tensors
from apr.errors import LimitError, located
from apr.mapping import map_tensors
from apr.planning.plan import Plan, plan_types
from apr.planning.policy import Policy
from apr.storage.sinks import Sink
from apr.storage.watch import watching
from apr.tensors.job import Job, Progress
from apr.tensors.options import SaveOptions
from apr.tensors.source import Source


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
    request = check_request(source, destination, kind, options, policy, replace)
    policy, target = request.policy, request.target
    layer_job = Job(request.job.threads, on_layer or options.get("progress"))

    with located(source.name):
        unpacked = _unpack(request, options)
        mapped = _map(unpacked, request)
        plan = plan_types(mapped, policy, target.storable(mapped))
        encoded, warnings = _encode(mapped, plan, request, dry_run)
    _verify_before_signing(request, dry_run)
    with calibrated(encoded, mapped, unpacked, policy, target, destination, layer_job, dry_run) as encoded:
        size = _write(encoded, request, dry_run)

    rows = tensor_reports(mapped.tensors, encoded.tensors, plan, keeps_aliases=target.keeps_aliases)
    return Report(
        source=source.name,
        destination=target.destination_name,
        source_size=source.size or request.decoded_size,
        size=size,
        seconds=0 if dry_run else time.perf_counter() - started,
        tensors=tuple(rows),
        notes=(*encoded.notes, *unpacking_notes(rows, mapped.tensors), *removal_notes(request.output)),
        warnings=(*warnings, *warnings_of(rows, policy, unpacked.tensors, mapped.tensors)),
    )


def _unpack(request: Request, options: SaveOptions) -> Source:
    """Plain or block tensors under their own names, with the adapters merged and the caller's metadata."""
    policy, naming = request.policy, request.target.naming
    source = apply_adapters(unwrap_checkpoint(request.source, naming), request.adapters, policy)
    return policy.mark_exact(unpack_for(describe_model(source, options), naming, policy))


def _map(source: Source, request: Request) -> Source:
    policy, target = request.policy, request.target
    mapped = map_tensors(
        source, target.naming, quantizing=policy.quantizes, casting=bool(policy.cast), mmproj=request.mmproj
    )
    return target.prepare(with_scale_tensors(mapped))


def _encode(source: Source, plan: Plan, request: Request, dry_run: bool) -> tuple[Source, list[str]]:
    """The source in its planned types, and the warnings about tensors that lack an importance matrix."""
    importance = request.policy.importance(source)
    warnings = check_importance(source, plan, request.policy, importance, demand=not dry_run)
    encoded = encode(source, plan, importance)
    return label_types(encoded, source, request.target.naming, request.policy, importance), warnings


def _verify_before_signing(request: Request, dry_run: bool) -> None:
    """A new signature must not vouch for a signed source that has been altered."""
    if request.source.envelope.signed and request.target.options.protection.signer and not dry_run:
        request.source.verify(Job(request.job.threads))


def _write(source: Source, request: Request, dry_run: bool) -> int | None:
    target = request.target
    with located(target.destination_name, only=LimitError):
        return target.size(source) if dry_run else target.write(source, request.output, request.job)
