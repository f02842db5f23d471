"""llama.cpp's importance matrices: how much each column of each weight matters to the model's output."""

import math
import os
from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager

from apr.errors import FormatError, located
from apr.formats.gguf.header import MAGIC, Contents, read_contents
from apr.formats.gguf.values import Keys, Kind, lookup, typed
from apr.storage.local import LocalFile
from apr.tensors.roles import Counterpart, Role
from apr.tensors.source import Source, Tensor

_SUMS, _COUNTS = ".in_sum2", ".counts"
_LARGEST_FLOAT32 = 3.4e38


def read_importance(path: str, source: Source) -> dict[str, bytes]:
    """A float32 for each column, under the names of the source's tensors that have an entry."""
    importance = {}
    with _opened(path) as contents:
        entries = _entries(contents)
        for name, tensor in source.tensors.items():
            entry, transposed, _ = (
                Counterpart(name) if name in entries else tensor.counterpart or Counterpart(name)
            )
            # The entry of a transposed weight is for its rows, and blocks do not run that way.
            if transposed or entry not in entries:
                continue
            with located(f"entry {entry!r}"):
                weights = _mean_squares(*entries[entry])
                if (len(weights),) == tensor.shape[-1:]:
                    importance[name] = weights.tobytes()
                elif tensor.role is not Role.EMBEDDING and entry != "token_embd.weight":
                    raise FormatError(
                        f"it has {len(weights):,} columns, but the tensor {name!r} has the shape "
                        f"{list(tensor.shape)}; use a matrix that was made for this model"
                    )
    return importance


def provenance(path: str) -> Keys:
    """The keys with which llama-quantize records the matrix that it used."""
    with _opened(path) as contents:
        datasets = lookup(contents.keys, "imatrix.datasets", list, [])
        name = os.fsencode(os.path.basename(path)).decode(errors="replace")
        keys = {"file": typed(Kind.STRING, name), "entries_count": typed(Kind.U32, len(_entries(contents)))}
        if datasets and isinstance(datasets[0], str):
            keys["dataset"] = typed(Kind.STRING, datasets[0])
        if chunks := contents.keys.get("imatrix.chunk_count"):
            keys["chunks_count"] = chunks
    return {f"quantize.imatrix.{key}": value for key, value in keys.items()}


@contextmanager
def _opened(path: str) -> Iterator[Contents]:
    with closing(LocalFile(path, mmap=False)) as storage, located(path):
        if storage.read(0, min(storage.size, len(MAGIC))) != MAGIC:
            raise FormatError(
                "expected an importance matrix in GGUF form. llama-imatrix converts the older form: "
                "llama-imatrix --in-file old.dat -o new.gguf"
            )
        yield read_contents(storage)


def _entries(contents: Contents) -> dict[str, tuple[Tensor, Tensor]]:
    tensors = contents.tensors
    entries = {}
    for name in tensors:
        if name.endswith((_SUMS, _COUNTS)):
            entry = name.rpartition(".")[0]
            if missing := {entry + _SUMS, entry + _COUNTS} - tensors.keys():
                raise FormatError(f"it has the tensor {name!r}, but not {missing.pop()!r}")
            entries[entry] = tensors[entry + _SUMS], tensors[entry + _COUNTS]
    if not entries:
        raise FormatError(
            f"it is no importance matrix, since no tensor ends in {_SUMS}; llama-imatrix makes one"
        )
    return entries


def _mean_squares(sums: Tensor, counts: Tensor) -> "array[float]":
    """The experts of one tensor have a row of sums each, and are pooled."""
    if {sums.dtype, counts.dtype} != {"F32"} or not counts.elements or sums.elements % counts.elements:
        raise FormatError(
            f"expected F32 sums with a row for each F32 count, found {sums.dtype} {list(sums.shape)} "
            f"and {counts.dtype} {list(counts.shape)}"
        )
    totals, tokens = array("f", sums.data.read()), array("f", counts.data.read())
    for values in (totals, tokens):
        if not math.isfinite(sum(values)) or min(values, default=0) < 0:
            bad = next(value for value in values if not 0 <= value < math.inf)
            raise FormatError(f"expected finite values that are not negative, found {bad}; make it again")
    count, columns = sum(int(value + 0.5) for value in tokens), len(totals) // len(tokens)
    if not count:
        return array("f", [1.0]) * columns
    if len(tokens) == 1:
        return array("f", [total / count for total in totals])
    return array("f", [min(sum(totals[at::columns]) / count, _LARGEST_FLOAT32) for at in range(columns)])
