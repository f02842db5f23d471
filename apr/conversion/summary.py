"""A conversion's report in words."""

from collections import defaultdict
from collections.abc import Iterator

from apr.byte_sizes import format_size
from apr.conversion.report import Report, TensorReport

_NAMES_SHOWN = 2


def summary(report: Report) -> Iterator[str]:
    size = "a size that depends on compression" if report.size is None else format_size(report.size)
    yield f"{report.destination}: {format_size(report.source_size)} -> {size}" + _speed(report)
    if report.weights:
        yield f"{report.weights:,} weights at {report.bits_per_weight:.2f} bits per weight"
    groups: dict[tuple[str, str | None], list[TensorReport]] = defaultdict(list)
    for tensor in report.tensors:
        if not tensor.alias:
            groups[tensor.dtype, tensor.reason].append(tensor)
    weights = {key: sum(tensor.weights for tensor in group) for key, group in groups.items()}
    total = max(1, report.weights)
    for dtype, reason in sorted(groups, key=lambda key: -weights[key]):
        group = groups[dtype, reason]
        count = f"{len(group):5,} tensor{'s' * (len(group) > 1)}"
        line = f"  {dtype:<7}{weights[dtype, reason] / total:6.1%} {count}"
        yield f"{line}: {reason}" if reason else line
        if reason:
            yield f"  {'':13} {some([tensor.name for tensor in group], 1)}"
    if report.fallback_share:
        yield f"{report.fallback_share:.1%} of the weights fell back to another type"
    yield from (f"note: {note}" for note in report.notes)
    yield from (f"warning: {warning}" for warning in report.warnings)


def some(names: list[str], shown: int = _NAMES_SHOWN) -> str:
    """A few of the names, and a count of the rest."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(repr, names[:shown])) + rest


def _speed(report: Report) -> str:
    if not report.seconds:
        return ""
    return f" in {report.seconds:.2f} s ({format_size(report.source_size / report.seconds)}/s)"
