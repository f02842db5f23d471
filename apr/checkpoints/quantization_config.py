"""Recognising checkpoints that another tool has quantized, whose raw values are not the weights."""

import re

from apr.constants import MAX_METADATA_SIZE
from apr.errors import AprError, QuantizationError
from apr.metadata.values import parse_json
from apr.tensors.source import Source

_SCALE = re.compile(r"(^|[._])(weight_scale(_inv)?|scale_weight|scales?)$")


def refuse_foreign_scheme(source: Source) -> None:
    scheme = _declared_scheme(source)
    has_fp8 = any(tensor.dtype.startswith("F8") for tensor in source.tensors.values())
    scale = next(filter(_SCALE.search, source.tensors), None) if has_fp8 else None
    if scale:
        scheme = f"FP8 with scale tensors, such as {scale!r}"
    if scheme:
        raise QuantizationError(
            f"{source.name}: it is already quantized by another scheme ({scheme}), whose values mean nothing "
            "without their scales; start from the model's 16-bit weights"
        )


def _declared_scheme(source: Source) -> str | None:
    config = source.files.get("config.json")
    if config is None or config.size > MAX_METADATA_SIZE:
        return None
    text = config.read()
    try:
        scheme = parse_json(text, "config.json")["quantization_config"]
        return str(scheme.get("quant_method", "an unnamed quantization_config"))
    except (AprError, AttributeError, KeyError, TypeError):
        return None
