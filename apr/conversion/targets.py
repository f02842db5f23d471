"""Choosing the output's format, and refusing options that it cannot hold."""

import os
from importlib import import_module

from apr.constants import Compression, ModelType
from apr.dtypes import KERNEL_FLOATS
from apr.errors import UsageError
from apr.planning.policy import parse_overrides
from apr.storage.sinks import Sink
from apr.storage.urls import is_url, public_name
from apr.tensors.options import KEEP, SaveOptions, WriteOptions, given
from apr.tensors.source import Source
from apr.tensors.target import DEPEND_ON_FORMAT, Target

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


def format_of(destination: str | Sink, *, lenient: bool = False) -> str:
    """Return "apr", "gguf", "safetensors" or "folder". If `lenient`, an unknown extension means .apr."""
    if not isinstance(destination, str):
        return "apr"
    shown = public_name(destination)
    destination = shown if is_url(destination) else destination
    extension = os.path.splitext(destination)[1].lower()
    if destination.endswith(("/", os.sep)) or (extension not in _EXTENSIONS and os.path.isdir(destination)):
        return "folder"
    if extension in _EXTENSIONS or (lenient and destination and extension not in _NOT_WRITTEN):
        return _EXTENSIONS.get(extension, "apr")
    raise UsageError(
        f"the name {shown!r} does not tell which format to write: end it with "
        f"{', '.join(_EXTENSIONS)}, or with '/' for a Hugging Face folder"
    )


def choose_target(source: Source, kind: str, destination_name: str, options: SaveOptions) -> Target:
    """Return the target for a format that `format_of` gave, or raise if it cannot honour an option."""
    module, class_name = _TARGETS[_layout(source, kind, options.get("layout"))].split(":")
    target_class: type[Target] = getattr(import_module(module), class_name)
    write_options = WriteOptions.of(options)
    overrides = set(parse_overrides(options).values())

    asked = given(options)
    if "mmproj" in asked and kind != "gguf":
        raise UsageError("mmproj writes a vision projector for llama.cpp, so the output must be a .gguf file")
    if write_options.compression == Compression.NONE:
        asked.discard("compression")
    if "target_size" in asked and "quantize" not in target_class.holds:
        raise UsageError(f"{target_class.name} holds no quantized types, so it takes no target size")
    if {"target_size", "compression"} <= asked:
        raise UsageError("a compressed file's size is known only afterwards, so it takes no target size")
    if source.value is None and overrides <= {*KERNEL_FLOATS, KEEP}:
        asked.discard("tensor_types")
    if refused := sorted(asked & DEPEND_ON_FORMAT - target_class.holds):
        recipe = str(options.get("quantize"))
        if "quantize" in refused and recipe.upper() in KERNEL_FLOATS and source.value is None:
            raise UsageError(f"{target_class.name} takes no recipe; to cast, use --dtype {recipe} (dtype=)")
        if kind == "gguf" and refused == ["sign"]:
            raise UsageError(
                "GGUF cannot hold a signature; an .apr file can, and apr release signs a folder of GGUF files"
            )
        what = ", ".join(refused).replace("flatten", "flattened kernels")
        raise UsageError(f"{target_class.name} cannot hold {what}; a streamed .apr file can")
    if source.value is not None and (refused := sorted(asked & {"dtype", "exact"})):
        raise UsageError(f"the plain layout holds no tensors, so it takes no {' or '.join(refused)}")
    model_type = options.get("model_type")
    if target_class.names_model_type and model_type is not None and model_type not in list(ModelType):
        raise UsageError(f"{target_class.name} holds a model type by name, and {model_type} has none")
    return target_class(write_options, destination_name)


def _layout(source: Source, kind: str, asked: str | None) -> str:
    layout = None if asked is None else str(asked).lower()
    if layout is not None and layout not in LAYOUTS:
        raise UsageError(f"layout must be one of {', '.join(LAYOUTS)}, not {asked!r}")
    if layout is not None and kind != "apr":
        raise UsageError("layout applies only to .apr files")
    if kind == "apr":
        kind = layout or ("streamed" if source.value is None else "plain")
    if source.holds_estimator and kind != "streamed":
        raise UsageError(f"{source.name} holds a scikit-learn estimator, so it cannot be written as {kind}")
    if (kind == "plain") != (source.value is not None):
        held = "tensors" if source.value is None else "one value (a dataclass or bytes) and no tensors"
        raise UsageError(f"{source.name} holds {held}, so it cannot be written as {kind}")
    return kind
