"""Recognises checkpoints that another tool has quantized, and checks the options in that tool's config."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

from apr.errors import QuantizationError, UnsupportedError
from apr.formats.huggingface.config import CONFIG, Files, as_json
from apr.formats.huggingface.weights import json_if_valid
from apr.tensors.data import Data
from apr.tensors.source import Naming, Source, Tensor

_KEYS = ("quantization_config", "compression_config")  # compressed-tensors first used the second
MLX, _MLX_KEY = "mlx", "quantization"
_GPTQ_FILE, _MODELOPT_FILE = "quantize_config.json", "hf_quant_config.json"
_FP8_SCALE = re.compile(r"(^|[._])(weight_scale(_inv)?|scale_weight|scales?)$")
_PACKED_ENDINGS = (".qweight", ".weight_packed", ".bitsandbytes__nf4", ".bitsandbytes__fp4", ".SCB")
# These end the names of integer codes and of their scales: in MLX, in gpt-oss, and in most other checkpoints.
_CODES_AND_SCALES = (
    *((".weight", ".scales"), ("_blocks", "_scales"), (".blocks", ".scales")),
    (".weight", ".weight_scale"),
)


class Options(NamedTuple):
    """Three lists that together hold every option of a library, up to its release `version`."""

    followed: Set[str]
    harmless: Set[str]  # They steered the tool's work, choose a kernel, or repeat what the tensors show.
    refused: Set[str] = frozenset()
    version: tuple[int, ...] = ()  # major and minor; empty if a config does not say which release saved it

    def lists(self, name: str) -> bool:
        return name in self.followed or name in self.harmless or name in self.refused

    def objection(self, values: Mapping[str, Any], saved_by: object = "") -> str | None:
        """Describe the first option that is set and that apr cannot follow, if there is one.

        The library ignores an option that is in no list, and so does apr. But if `saved_by` is a later
        release than the lists are for, that release may act on it.
        """
        is_later = bool(self.version) and version_of(saved_by)[:2] > self.version
        for name, value in values.items():
            if value and name in self.refused:
                return f"{name!r} to {value!r:.60}"
            if value and is_later and not self.lists(name):
                return f"{name!r:.60}, an option from release {saved_by!r:.40}, to {value!r:.60}"
        return None


def version_of(text: object) -> tuple[int, ...]:
    """Return the first three numbers in a release's name, such as `0.19.1` or `gptqmodel:5.6.0`."""
    return tuple(map(int, re.findall(r"\d{1,9}", str(text))[:3]))


class SchemeError(QuantizationError, UnsupportedError):
    """The checkpoint has a scheme, or a form of one, that cannot be unpacked."""


def unsupported(form: str, known: str) -> SchemeError:
    return SchemeError(
        f"it has another library's quantization that apr cannot unpack: {form}. apr reads {known}; "
        "start from the model's 16-bit weights"
    )


def check_options(options: Options, settings: Mapping[str, Any], saved_by: object = "") -> None:
    if objection := options.objection(settings, saved_by):
        raise SchemeError(
            f"its quantization config sets {objection}, which apr does not support; "
            "start from the model's 16-bit weights"
        )


class Scheme(NamedTuple):
    method: str  # the config's quant_method
    settings: Mapping[str, Any]
    model_type: object
    in_config: bool  # False if only the quantizer's own file declares it
    disputed: tuple[str, ...] = ()  # the settings to which config.json and that file give different values


def declared_scheme(source: Source) -> Scheme | None:
    """Return the scheme named in config.json, at any depth, or in GPTQ's or ModelOpt's own file."""
    config = _json_object(source, CONFIG)
    if mlx := _mlx_settings(source, config):
        return Scheme(MLX, mlx, config.get("model_type"), in_config=True)
    found = [section[key] for section in _sections(config) for key in _KEYS if section.get(key)]
    settings = found[0] if found else {}
    if not isinstance(settings, dict):
        settings = {"quant_method": settings}
    method = settings.get("quant_method") or _implied_method(settings)
    own_file: dict[str, Any] = {}
    if method in (None, "gptq") and (gptq := _json_object(source, _GPTQ_FILE)):
        method, own_file = method or gptq.get("quant_method") or gptq.get("method") or "gptq", gptq
    if method in (None, "modelopt") and (modelopt := _json_object(source, _MODELOPT_FILE)):
        inner = modelopt.get("quantization")
        method, own_file = "modelopt", inner if isinstance(inner, dict) else modelopt
    if not (method or found):
        return None
    settings = own_file | {name: value for name, value in settings.items() if value is not None}
    disputed = tuple(name for name, value in own_file.items() if value not in (None, settings[name]))
    name = str(method or "unnamed").lower()[:60]
    return Scheme(name, settings, config.get("model_type"), bool(found), disputed)


def without_scheme(source: Source) -> dict[str, Data]:
    """Return the attached files, with every mention of a quantization scheme removed."""
    files = {path: data for path, data in source.files.items() if path not in (_GPTQ_FILE, _MODELOPT_FILE)}
    config = _json_object(source, CONFIG)
    keys = (*_KEYS, "expert_dtype", *([_MLX_KEY] if _mlx_settings(source, config) else []))
    if [section.pop(key) for section in _sections(config) for key in keys if key in section]:
        files[CONFIG] = as_json(config)
    return files


def saved_by_mlx(source: Source) -> bool:
    """Return whether this is a model in MLX's layout. Its files say so, or its quantized weights show it."""
    return source.naming is Naming.HUGGING_FACE and (
        source.metadata.custom.get("format") == MLX
        or any(
            each.dtype == "U32" and _is_packed(name, source.tensors) for name, each in source.tensors.items()
        )
    )


def _mlx_settings(source: Source, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return MLX's settings, which name no method. It reads the first of these keys, and writes both."""
    settings = config.get(_MLX_KEY) or config.get(_KEYS[0])
    if not isinstance(settings, dict) or "quant_method" in settings:
        return None
    return settings if saved_by_mlx(source) else None


def refuse_declared_scheme(source: Source) -> None:
    """Raise if the source has a scheme. A caller that sees one tensor at a time cannot apply scales."""
    if scheme := declared_scheme(source):
        raise SchemeError(
            f"{source.name}: it is already quantized by another scheme ({scheme.method}), whose values mean "
            "nothing without their scales; write it as it is, and then convert it"
        )


def refuse_undeclared_scheme(source: Source) -> None:
    """Raise if some tensors are plainly packed, although no config says how."""
    if scheme := _signs_of_packing(source.tensors):
        raise SchemeError(
            f"it is already quantized by another scheme ({scheme}), and no quantization_config says how. "
            f"Convert the model's whole folder, with its {CONFIG}, or start from its 16-bit weights"
        )


def _signs_of_packing(tensors: Mapping[str, Tensor]) -> str | None:
    has_fp8 = any(tensor.dtype.startswith("F8") for tensor in tensors.values())
    if has_fp8 and (scale := next(filter(_FP8_SCALE.search, tensors), None)):
        return f"FP8 with scale tensors, such as {scale!r}"
    return next((f"packed tensors, such as {name!r}" for name in tensors if _is_packed(name, tensors)), None)


def _is_packed(name: str, tensors: Mapping[str, Tensor]) -> bool:
    has_scales = tensors[name].dtype in ("U8", "I8", "U32") and any(
        name.endswith(codes) and name.removesuffix(codes) + scales in tensors
        for codes, scales in _CODES_AND_SCALES
    )
    return has_scales or name.endswith(_PACKED_ENDINGS)


def _implied_method(settings: Mapping[str, Any]) -> str | None:
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else None


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the config, and then each config nested in it, such as `text_config`."""
    pending = [config]
    for section in pending:
        yield section
        pending += [value for key, value in section.items() if isinstance(value, dict) and key not in _KEYS]


def _json_object(source: Source, path: str) -> dict[str, Any]:
    """Return an attached file's JSON object. A damaged file is an error only beside packed tensors."""
    if isinstance(value := json_if_valid(source.files.get(path)), dict):
        return value
    matters = path in source.files and _signs_of_packing(source.tensors)
    return Files(source.files).json(path, dict[str, Any]) if matters else {}
