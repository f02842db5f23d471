"""What a conversion did."""

import math
import sys
import warnings
from dataclasses import dataclass

from apr.dtypes import DTYPES


@dataclass(frozen=True)
class TensorReport:
    """One tensor. `reason` says why it does not have the type asked for; `wanted` is set if it fell back."""

    name: str
    shape: tuple[int, ...]
    source_dtype: str
    dtype: str
    nbytes: int
    alias: str | None = None
    wanted: str | None = None
    reason: str | None = None

    @property
    def weights(self) -> int:
        """The number of elements stored for it, which is none for an alias."""
        return 0 if self.alias else math.prod(self.shape)

    @property
    def quantized(self) -> bool:
        """Whether it has a block type."""
        return self.dtype in DTYPES and DTYPES[self.dtype].quantized


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `convert` and `save` return. `str()` gives the summary that the command prints.

    `size` is None only in a dry run with compression.
    """

    source: str
    destination: str
    source_size: int
    size: int | None
    seconds: float
    tensors: tuple[TensorReport, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def weights(self) -> int:
        """The number of elements in all tensors."""
        return sum(tensor.weights for tensor in self.tensors)

    @property
    def bits_per_weight(self) -> float:
        """The tensors' real size over their elements, before any compression."""
        return 8 * sum(tensor.nbytes for tensor in self.tensors if not tensor.alias) / max(1, self.weights)

    @property
    def fallback_share(self) -> float:
        """The share of the weights, from 0 to 1, that could not take the type chosen for them."""
        return sum(tensor.weights for tensor in self.tensors if tensor.wanted) / max(1, self.weights)

    def __str__(self) -> str:
        from apr.conversion.summary import summary

        return "\n".join(summary(self))


def warn_of(report: Report) -> None:
    """Raise the report's warnings as Python's, at the line of the program that called apr."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("apr."):
        frame, level = frame.f_back, level + 1
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=level)
