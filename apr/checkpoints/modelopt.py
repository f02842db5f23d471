"""NVIDIA's ModelOpt: NVFP4, FP8, or both in one model."""

from collections.abc import Iterator, Mapping
from typing import Any

from apr.checkpoints.fp8 import BY_ROW, BY_TENSOR, fp8_weights
from apr.checkpoints.nvfp4 import nvfp4_weight
from apr.checkpoints.parts import Parts, Weight
from apr.checkpoints.quantization_config import unsupported

NAME = "ModelOpt"
OWN_TENSORS = r"(weight_scale(_2)?|_scale_inv|pre_quant_scale)$"

_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MIXED_PRECISION")
_FP8_BLOCK = (128, 128)


def weights(parts: Parts, settings: Mapping[str, Any]) -> Iterator[Weight]:
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm not in _ALGORITHMS:
        raise unsupported(f"ModelOpt's {algorithm!r:.60}", f"its {', '.join(_ALGORITHMS)}")
    for module in parts.stems(".weight"):
        name = f"{module}.weight"
        if parts.left[name].dtype == "U8":
            yield nvfp4_weight(parts, module, name, times=parts.factor(f"{module}.weight_scale_2"))
    yield from fp8_weights(parts, [BY_TENSOR, BY_ROW, _FP8_BLOCK])
