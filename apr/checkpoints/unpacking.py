"""Replaces a scheme's tensors by the weights that they encode, with no tensor left over or lost."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from types import ModuleType

from apr.architectures.model_types import WITH_CONV1D, WITH_WEIGHT_SCALES
from apr.checkpoints.parts import Parts, Weight
from apr.checkpoints.quantization_config import (
    MLX,
    Scheme,
    SchemeError,
    refuse_undeclared_scheme,
    unsupported,
    without_scheme,
)
from apr.errors import FormatError, some_of
from apr.tensors.ops import Transpose
from apr.tensors.recoded import recoded
from apr.tensors.source import Source, Tensor

# Each quant_method has a module, with a NAME, a pattern of its OWN_TENSORS and `weights()`.
_READERS = {
    "fp8": "fp8",
    "fbgemm_fp8": "fp8",
    "compressed-tensors": "compressed_tensors",
    "gptq": "gptq",
    "awq": "awq",
    "bitsandbytes": "bitsandbytes",
    "mxfp4": "mxfp4",
    "modelopt": "modelopt",
    MLX: "mlx",
}

# These settings change a weight's values, but no tensor's shape or type.
_INVISIBLE_SETTINGS = ("format", "checkpoint_format", "rotation")

# These match the scales with which a runtime quantizes a weight's inputs, and the attention cache.
_FOR_INPUTS = re.compile(r"[._](input_(global_scale|scale(_ub)?|zero_point)|activation_scale|qscale_act)$")
_FOR_CACHE = re.compile(r"(attn|attention)\.(([qkv]|kv)_(scale|zero_point)|[kv]_proj\.([kv]|output)_scale)$")

# GPT-2's layers hold [in, out], and the tools that pack only linear layers transpose them first.
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
_LINEAR_ONLY = ("gptq", "awq", "bitsandbytes")

_SCALED_WEIGHTS = re.compile(r"\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.weight$")


def scheme_name(scheme: Scheme) -> str:
    if scheme.method not in _READERS:
        return scheme.method
    settings = scheme.settings  # An 8-bit config of bitsandbytes has an unused bnb_4bit_quant_type too.
    form = "int8" if settings.get("load_in_8bit") else settings.get("bnb_4bit_quant_type")
    form = settings.get("quant_algo") or form
    return str(_reader(scheme).NAME) + (f" {str(form).upper():.40}" if form else "")


def unpack_scheme(
    source: Source, scheme: Scheme, dtype: str, blocks: Container[str], *, for_llama_cpp: bool
) -> Source:
    reader, parts = _reader(scheme), Parts(source)
    if disputed := [name for name in scheme.disputed if name in _INVISIBLE_SETTINGS]:
        raise FormatError(f"config.json and the quantizer's own file disagree on {some_of(disputed)}")
    weights: list[Weight] = list(reader.weights(parts, scheme.settings))
    unused = [name for name in parts.left if _FOR_INPUTS.search(name) or _FOR_CACHE.search(name)]
    for name in unused:
        del parts.left[name]
    _refuse_leftovers(parts.left, reader)
    refuse_undeclared_scheme(replace(source, tensors=parts.left))
    if not (weights or unused):
        if scheme.method == MLX:  # MLX goes by the tensors, so its dequantized models may keep the settings.
            return replace(source, files=without_scheme(source))
        if not scheme.in_config:
            return source
        raise SchemeError(
            f"its config says that it is quantized with {scheme.method!r}, but no tensor is. "
            "If the weights are plain, remove quantization_config from config.json"
        )

    unpacked = {}
    applies_scales = for_llama_cpp and scheme.model_type in WITH_WEIGHT_SCALES
    for weight in (_in_model_layout(weight, scheme) for weight in weights):
        may_scale = applies_scales and bool(_SCALED_WEIGHTS.search(weight.name))
        name, tensor = _as_blocks(weight, blocks, may_scale=may_scale) or _as_floats(weight, dtype, parts)
        unpacked[weight.replaces] = name, tensor._replace(was_quantized=True)
    notes = [f"unpacked {len(weights):,} weights from {scheme_name(scheme)}"]
    if unused:
        notes.append(f"left out the scales for quantizing activations: {some_of(unused, 1)}")
    tensors = _in_order(list(source.tensors), parts.left, unpacked)
    return replace(source, tensors=tensors, files=without_scheme(source)).noting(*notes)


def _reader(scheme: Scheme) -> ModuleType:
    if scheme.method not in _READERS:
        raise unsupported(f"the method {scheme.method!r}", ", ".join(_READERS))
    return import_module(f"apr.checkpoints.{_READERS[scheme.method]}")


def _refuse_leftovers(left: Mapping[str, Tensor], reader: ModuleType) -> None:
    own = re.compile(reader.OWN_TENSORS)
    for name, tensor in left.items():
        if own.search(name):
            raise FormatError(f"tensor {name!r}: it is part of {reader.NAME}, but of no weight that is whole")
        is_bytes = tensor.dtype in ("U8", "I8", "I32", "U32") and name.endswith(".weight")
        if is_bytes or tensor.dtype.startswith(("F8", "F4")):
            raise FormatError(f"tensor {name!r}: it is {tensor.dtype}, and lacks the scales of {reader.NAME}")


def _in_model_layout(weight: Weight, scheme: Scheme) -> Weight:
    if scheme.model_type in WITH_CONV1D and scheme.method in _LINEAR_ONLY and _CONV1D.search(weight.name):
        return weight._replace(blocks=None, transposed_name=weight.name)
    return weight


def _as_blocks(weight: Weight, wanted: Container[str], *, may_scale: bool) -> tuple[str, Tensor] | None:
    blocks = weight.blocks
    if blocks is None or blocks.dtype not in wanted or (blocks.scale != 1 and not may_scale):
        return None
    data = blocks.make()
    if data is None:
        return None
    return weight.name, Tensor(blocks.dtype, weight.shape, data, scale=blocks.scale)


def _as_floats(weight: Weight, dtype: str, parts: Parts) -> tuple[str, Tensor]:
    tensor = recoded(Tensor("F32", weight.shape, weight.values), dtype, parts.place(weight.replaces))
    if weight.transposed_name is None:
        return weight.name, tensor
    if len(weight.shape) < 2:
        raise FormatError(f"tensor {weight.name!r}: it must be a matrix, found {list(weight.shape)}")
    return weight.transposed_name, Transpose().forward(tensor, lambda floats: floats)


def _in_order(
    names: Sequence[str], plain: Mapping[str, Tensor], unpacked: Mapping[str, tuple[str, Tensor]]
) -> dict[str, Tensor]:
    """Put each weight where its codes stood, so that the file is still read from front to back."""
    tensors: dict[str, Tensor] = {}
    for old in names:
        if old in unpacked:
            name, tensor = unpacked[old]
        elif old in plain:
            name, tensor = old, plain[old]
            if tensor.alias not in plain:
                tensor = tensor._replace(alias=None)
        else:
            continue
        if name in tensors:
            raise FormatError(f"it has the tensor {name!r} both packed and plain")
        tensors[name] = tensor
    return tensors
