"""Choosing the output's format, and refusing options that it cannot hold."""

import os
from importlib import import_module

from apr.constants import Compression
from apr.dtypes import KERNEL_FLOATS
from apr.planning.plan import KEEP, parse_overrides
from apr.storage.sinks import Destination
from apr.tensors.options import SaveOptions, given, parse_compression
from apr.tensors.source import Source
from apr.tensors.target import Target

# Each format is imported only when it is written.
_TARGETS = {
    "streamed": "apr.container.target:StreamedTarget",
    "plain": "apr.container.plain:PlainTarget",
    "apr1": "apr.formats.aprender.apr1:Apr1Target",
    "v2": "apr.formats.aprender.v2.writing:V2Target",
    "gguf": "apr.formats.gguf.target:GgufTarget",
    "safetensors": "apr.formats.huggingface.safetensors:SafetensorsTarget",
    "folder": "apr.formats.huggingface.target:FolderTarget",
}
LAYOUTS = ("streamed", "plain", "apr1", "v2")
_EXTENSIONS = {".apr": "apr", ".gguf": "gguf", ".safetensors": "safetensors"}
_NOT_WRITTEN = (".ckpt", ".h5", ".npy", ".npz", ".onnx", ".pt", ".pth")

# A target's `holds` lists those of these that it can honour. Every other option suits every format.
DEPEND_ON_FORMAT = frozenset(
    {"quantize", "tensor_types", "imatrix"}
    | {"compression", "sign", "password", "recipients"}
    | {"files", "model_type", "quality_score", "shard_size", "executor"}
)


def format_of(destination: Destination, *, lenient: bool = False) -> str:
    """ "apr", "gguf", "safetensors" or "folder". If `lenient`, an extension that means nothing is "apr"."""
    if not isinstance(destination, str):
        return "apr"
    if "://" in destination:
        raise ValueError(f"{destination}: apr writes only to local paths; write the file, then upload it")
    extension = os.path.splitext(destination)[1].lower()
    if destination.endswith("/") or (extension not in _EXTENSIONS and os.path.isdir(destination)):
        return "folder"
    if extension in _EXTENSIONS or (lenient and destination and extension not in _NOT_WRITTEN):
        return _EXTENSIONS.get(extension, "apr")
    raise ValueError(
        f"the name {destination!r} does not tell which format to write: end it with "
        f"{', '.join(_EXTENSIONS)}, or with '/' for a Hugging Face folder"
    )


def choose_target(source: Source, kind: str, options: SaveOptions) -> Target:
    layout = options.get("layout")
    if layout is not None:
        layout = str(layout).lower()
        if layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {options['layout']!r}")
        if kind != "apr":
            raise ValueError("layout applies only to .apr files")
    if kind == "apr":
        kind = layout or ("streamed" if source.value is None else "plain")
    if (kind == "plain") != (source.value is not None):
        held = "tensors" if source.value is None else "one value (a dataclass or bytes) and no tensors"
        raise ValueError(f"{source.name} holds {held}, so it cannot be written as {kind}")

    module, class_name = _TARGETS[kind].split(":")
    target_class: type[Target] = getattr(import_module(module), class_name)
    asked = given(options) & DEPEND_ON_FORMAT
    if parse_compression(options.get("compression"), Compression.NONE) == Compression.NONE:
        asked.discard("compression")
    if kind != "plain" and {*parse_overrides(options).values()} <= {*KERNEL_FLOATS, KEEP}:
        asked.discard("tensor_types")
    if refused := sorted(asked - target_class.holds):
        raise ValueError(f"{target_class.name} cannot hold {', '.join(refused)}; a streamed .apr file can")
    return target_class(options)
