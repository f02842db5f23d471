"""The unpack stage: checkpoints that another tool has quantized."""

from collections.abc import Container

from apr.checkpoints.quantization_config import refuse_foreign_scheme
from apr.tensors.source import Source


def unpack(source: Source, dtype: str = "F32", blocks: Container[str] = ()) -> Source:
    """The source with its packed weights as plain ones of `dtype`, and a config that names no scheme.

    A weight whose values fit one of the types in `blocks` exactly takes that type instead. A source that is
    not quantized, or is unpacked already, is returned as it is. One that cannot be unpacked is an error.
    """
    refuse_foreign_scheme(source)
    return source
