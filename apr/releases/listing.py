"""The files that a release lists, with what the record and their own headers say of each."""

from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

from apr.architectures.builds import oldest_build
from apr.architectures.uses import use_of
from apr.dtypes import DTYPES
from apr.formats.opening import open_source
from apr.releases.folder import Folder
from apr.releases.record import File, Measurement, Order
from apr.tensors.options import Access


class Listed(NamedTuple):
    order: Order
    files: dict[str, File]
    position: int  # its index in the order in which the entries were added
    edited: bool
    measurement: Measurement | None
    bits_per_weight: float
    quantized: bool
    signer: str | None
    use: str | None  # what llama.cpp takes it as, such as "model" or "embedding"
    oldest_build: int | None  # the oldest llama.cpp that runs it, if it needs a recent one

    @property
    def path(self) -> str:
        """The name of the file to open: the only one, or the first part."""
        return next(iter(self.files))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def calibrated(self) -> bool:
        return self.order.calibration is not None and not self.edited


def listing(folder: Folder, names: Iterable[str]) -> list[Listed]:
    """Describe the folder's entries that have these names, the largest first."""
    listed = (_listed(folder, name, position) for position, name in enumerate(names))
    return sorted(listed, key=lambda each: -each.size)


def _listed(folder: Folder, name: str, position: int) -> Listed:
    entry = folder.entries[name]
    assert entry.order
    with closing(open_source(folder / next(iter(entry.present)), Access())) as model:
        keys = model.gguf_keys if model.format == "gguf" else {}
    tensors = [tensor for tensor in model.tensors.values() if not tensor.alias]
    types = {tensor.dtype for tensor in tensors}
    return Listed(
        order=entry.order,
        files=entry.present,
        position=position,
        edited=bool(entry.edited),
        measurement=entry.measurement,
        bits_per_weight=8 * sum(t.data.size for t in tensors) / max(1, sum(t.elements for t in tensors)),
        quantized=any(dtype not in DTYPES or DTYPES[dtype].quantized for dtype in types),
        signer=model.envelope.signer,
        use=use_of(keys),
        oldest_build=oldest_build(keys, types, model.tensors) if keys else None,
    )
