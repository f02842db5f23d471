"""Quantize ML models, and store them checksummed, signed, encrypted and compressed.

What `__all__` lists is public, and so are the modules `metadata`, `security`, `aprender` and `torch`.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from apr.constants import (
    FORMAT_VERSION,
    HEADER_SIZE,
    MAGIC,
    MAX_UNCOMPRESSED_SIZE,
    MMAP_THRESHOLD,
    Compression,
    Flags,
    ModelType,
)
from apr.constants import VERSION as _VERSION
from apr.errors import (
    AprError,
    ChecksumError,
    DecryptionError,
    FormatError,
    LimitError,
    ModelTypeError,
    QuantizationError,
    SignatureError,
    UnsupportedError,
)

try:
    from apr._kernels import backend, backends
except UnsupportedError as _error:
    # A wrong APR_BACKEND fails here, before the command can catch anything.
    if sys.argv[0].rpartition("/")[2] != "apr" and not (sys.argv[0] == "-m" and "apr" in sys.orig_argv):
        raise
    print(f"apr: {_error}", file=sys.stderr)
    sys.exit(2)

__version__ = _VERSION

__all__ = [
    "FORMAT_VERSION",
    "HEADER_SIZE",
    "MAGIC",
    "MAX_UNCOMPRESSED_SIZE",
    "MMAP_THRESHOLD",
    "AprError",
    "ChecksumError",
    "Compression",
    "DecryptionError",
    "Flags",
    "FormatError",
    "Header",
    "LimitError",
    "Metadata",
    "ModelInfo",
    "ModelType",
    "ModelTypeError",
    "OpenOptions",
    "QuantizationError",
    "QuantizedTensor",
    "Reader",
    "Report",
    "SaveOptions",
    "SignatureError",
    "TensorInfo",
    "TensorReport",
    "UnsupportedError",
    "Writer",
    "backend",
    "backends",
    "convert",
    "crc32",
    "dequantize",
    "inspect",
    "inspect_bytes",
    "linear",
    "load",
    "load_auto",
    "load_from_bytes",
    "load_mmap",
    "open",
    "quantize",
    "save",
    "save_to_bytes",
    "verify",
]

# The rest is imported on first use, so the command converts a file without waiting for NumPy.
_LAZY = {
    "apr.api": (
        "convert inspect inspect_bytes load load_auto load_from_bytes load_mmap "
        "open save save_to_bytes verify"
    ),
    "apr.conversion.report": "Report TensorReport",
    "apr.conversion.writer": "Writer",
    "apr.metadata.core": "Metadata",
    "apr.tensors.info": "Header ModelInfo TensorInfo",
    "apr.tensors.options": "OpenOptions SaveOptions",
    "apr.tensors.reader": "Reader",
    "apr.quant.quantize": "crc32 dequantize quantize",
    "apr.quant.linear": "linear",
    "apr.quant.tensor": "QuantizedTensor",
}
_MODULES = ("aprender", "metadata", "security", "torch")

if TYPE_CHECKING:
    from apr import aprender as aprender
    from apr import metadata as metadata
    from apr import security as security
    from apr import torch as torch
    from apr.api import (
        convert,
        inspect,
        inspect_bytes,
        load,
        load_auto,
        load_from_bytes,
        load_mmap,
        open,
        save,
        save_to_bytes,
        verify,
    )
    from apr.conversion.report import Report, TensorReport
    from apr.conversion.writer import Writer
    from apr.metadata.core import Metadata
    from apr.quant.linear import linear
    from apr.quant.quantize import crc32, dequantize, quantize
    from apr.quant.tensor import QuantizedTensor
    from apr.tensors.info import Header, ModelInfo, TensorInfo
    from apr.tensors.options import OpenOptions, SaveOptions
    from apr.tensors.reader import Reader
else:

    def __getattr__(name):
        if name in _MODULES:
            return import_module(f"apr.{name}")
        for module, names in _LAZY.items():
            if name in names.split():
                return globals().setdefault(name, getattr(import_module(module), name))
        raise AttributeError(f"module 'apr' has no attribute {name!r}")

    def __dir__():
        # Not torch: tools that walk dir() would import it.
        return [*__all__, "__version__", *_MODULES[:-1]]
