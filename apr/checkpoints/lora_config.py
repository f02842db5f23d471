"""An adapter's adapter_config.json, as peft saves it. A setting that apr would not follow is an error."""

import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import Files

ADAPTER_CONFIG = "adapter_config.json"

# These matter only in training, or choose the modules to adapt, which the tensors' names show.
_WITHOUT_EFFECT = {
    *("auto_mapping", "inference_mode", "task_type", "runtime_config", "megatron_config", "megatron_core"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_tie", "target_modules_to_tie", "bias", "lora_bias", "lora_dropout", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("merge_weights", "enable_lora", "unsloth_fixed"),
}
# The other ways to start training, such as PiSSA's, change the base's weights too.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class LoraConfig(msgspec.Struct, frozen=True):
    peft_type: str = "LORA"
    peft_version: str = ""
    base_model_name_or_path: str = ""
    revision: str = ""
    r: int = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scaling(self, module: str) -> float:
        """What the product of a module's two factors is multiplied by."""
        rank, alpha = self.rank(module), _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(_ends_with(name, target) for target in self.target_parameters)

    def token_indices(self, module: str) -> list[int] | None:
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((indices[ending] for ending in indices if _ends_with(module, ending)), None)

    def version(self) -> tuple[int, ...]:
        """Of the peft that saved it. Older ones than 0.18 do not say, which gives an empty tuple."""
        return tuple(map(int, re.findall(r"\d{1,9}", self.peft_version)[:3]))


def read_config(files: Files) -> LoraConfig:
    values = files.json(ADAPTER_CONFIG, dict[str, Any])
    values = {name: value for name, value in values.items() if value is not None}
    if str(kind := values.get("peft_type", "LORA")).upper() != "LORA":
        raise UnsupportedError(f"it is an adapter of the kind {kind!r:.40}; apr knows LoRA, rsLoRA and DoRA")
    for name, value in values.items():
        if value and name not in LoraConfig.__struct_fields__ and name not in _WITHOUT_EFFECT:
            raise UnsupportedError(
                f"{ADAPTER_CONFIG} sets {name!r:.60} to {value!r:.60}, which apr does not support"
            )
    for name in ("r", "lora_alpha"):
        if name not in values:
            raise FormatError(f"{ADAPTER_CONFIG} lacks {name!r}, so the adapter's strength is unknown")
    try:
        config = msgspec.convert(values, LoraConfig, strict=False)
    except msgspec.ValidationError as error:
        raise FormatError(f"{ADAPTER_CONFIG} is not as expected: {error}") from None
    if config.init_lora_weights not in _INITS_THAT_KEEP_THE_BASE:
        raise UnsupportedError(
            f"{ADAPTER_CONFIG} sets 'init_lora_weights' to {config.init_lora_weights!r:.40}, so the adapter "
            "may belong to changed base weights. If the source holds those, set it to true; otherwise have "
            "peft save a plain LoRA, with path_initial_model_for_weight_conversion"
        )
    if min((config.r, *config.rank_pattern.values())) < 1:
        raise FormatError(f"{ADAPTER_CONFIG}: every rank must be at least 1")
    if not all(abs(alpha) < 1e30 for alpha in (config.lora_alpha, *config.alpha_pattern.values())):
        raise FormatError(f"{ADAPTER_CONFIG}: every alpha must be a finite number")
    return config


def _by_pattern(patterns: Mapping[str, float], module: str, default: float) -> float:
    """A key is a regular expression for the last parts of a module's name. The first that fits applies."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        except re.error as error:
            raise FormatError(f"{ADAPTER_CONFIG}: the pattern {pattern!r:.80} is invalid: {error}") from None
    return default


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")
