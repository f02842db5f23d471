"""A conversion that is ready to be written: what each of its lazy stages gave."""

from collections.abc import Sequence
from typing import NamedTuple

from apr.conversion.advice import exposure_warnings, flatten_notes, warnings_of
from apr.conversion.destination import removal_notes
from apr.conversion.report import Report, tensor_reports
from apr.conversion.request import Request
from apr.conversion.unpacking import unpacking_notes
from apr.planning.plan import Plan
from apr.planning.policy import Policy
from apr.tensors.source import Source


class Prepared(NamedTuple):
    request: Request
    unpacked: Source
    mapped: Source
    plan: Plan
    encoded: Source
    warnings: Sequence[str]

    def maps_like(self, unpacked: Source, policy: Policy) -> bool:
        """Whether the same source, unpacked under another policy, would be mapped as this one was."""
        own = self.request.policy
        same_options = (own.quantizes, own.cast) == (policy.quantizes, policy.cast)
        return same_options and _types(self.unpacked) == _types(unpacked)

    def report(self, written: Source, size: int | None, seconds: float) -> Report:
        """`written` is the encoded source, as calibration left it."""
        request, mapped = self.request, self.mapped.tensors
        rows = tensor_reports(mapped, written.tensors, self.plan, keeps_aliases=request.target.keeps_aliases)
        return Report(
            source=request.source.name,
            destination=request.target.name_to_open(written),
            source_size=request.source.size or request.decoded_size,
            size=size,
            seconds=seconds,
            tensors=tuple(rows),
            notes=(
                *written.notes,
                *unpacking_notes(rows, mapped),
                *flatten_notes(rows, mapped, request.target),
                *removal_notes(request.output),
            ),
            warnings=(
                *self.warnings,
                *warnings_of(rows, request.policy, self.unpacked.tensors, mapped),
                *exposure_warnings(written.metadata, request.target),
            ),
        )


def _types(source: Source) -> dict[str, tuple[str, str | None]]:
    return {name: (tensor.dtype, tensor.rounds_to) for name, tensor in source.tensors.items()}
