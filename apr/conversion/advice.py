"""The warnings of a conversion: signs that the result is not what the caller meant."""

from collections.abc import Iterator, Mapping, Sequence

from apr.conversion.report import TensorReport
from apr.dtypes import DTYPES
from apr.errors import some_of
from apr.planning.plan import LEFT_BY_RECIPE
from apr.planning.policy import Policy
from apr.tensors.source import Tensor


def warnings_of(
    rows: Sequence[TensorReport], policy: Policy, opened: Mapping[str, Tensor], mapped: Mapping[str, Tensor]
) -> Iterator[str]:
    """`opened` and `mapped` are the tensors before and after the map stage."""
    changed = [row for row in rows if row.dtype != row.source_dtype and not row.alias]
    if again := [row.name for row in changed if row.quantized and DTYPES[row.source_dtype].quantized]:
        yield f"already quantized, so quantizing again adds to the error: {some_of(again)}"
    left = [row for row in rows if row.reason == LEFT_BY_RECIPE]
    if left and 2 * sum(row.weights for row in left) > sum(row.weights for row in rows):
        yield (
            f"most weights stay unquantized, since the recipe leaves {some_of([row.name for row in left])}; "
            "--tensor-type gives them a type"
        )
    every_name = (known_as for name, tensor in mapped.items() for known_as in (name, *tensor.origins))
    for glob in (*policy.override_globs.unmatched(every_name), *policy.exact.unmatched(opened)):
        yield f"the pattern {glob!r} matches no tensor"
