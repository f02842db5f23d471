"""An adapter's adapter_config.json, as peft saves it. A setting that apr would not follow is an error."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec

from apr.checkpoints.lora_patterns import Patterns, compile_pattern
from apr.checkpoints.quantization_config import Options
from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import Files
from apr.formats.huggingface.weights import ADAPTER_CONFIG

# The other initializations, such as PiSSA's, change the base's weights too.
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_RANK_MAJOR, _BY_EXPERT = "rank_major", "grouped_by_expert"
UNKNOWN_ORDER = (
    "Unsloth has trained experts with two orders of B's columns, and this adapter does not say or show "
    f"which it has. Set 'lora_B_layout' in {ADAPTER_CONFIG}: {_BY_EXPERT!r} if Unsloth's own "
    f"expert kernels trained it before release 2026.9.6, or else {_RANK_MAJOR!r}, as in peft"
)


class _ExpertLayout(
    msgspec.Struct, frozen=True, rename={"lora_a": "lora_A_layout", "lora_b": "lora_B_layout"}
):
    """Unsloth's record of how the factors order their experts: for the adapter, and for each parameter."""

    lora_a: str = _BY_EXPERT
    lora_b: str | None = None
    parameters: dict[str, "_ExpertLayout"] = {}


class _AutoMapping(msgspec.Struct, frozen=True):
    """What Unsloth adds to peft's `auto_mapping`: its mark, and a copy of its record."""

    unsloth_fixed: bool = False
    unsloth_fused_expert_lora: _ExpertLayout | None = None


class LoraConfig(msgspec.Struct, frozen=True, dict=True):
    """The settings that apr follows."""

    peft_type: str = "LORA"
    peft_version: str = ""  # absent before peft 0.18
    base_model_name_or_path: str = ""
    revision: str = ""
    r: int = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True
    target_modules: frozenset[str] | str = frozenset()
    exclude_modules: frozenset[str] | str = frozenset()
    layers_to_transform: list[int] | int = []
    modules_to_save: list[str] = []
    target_parameters: frozenset[str] = frozenset()
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    auto_mapping: _AutoMapping = _AutoMapping()
    # Unsloth adds these.
    lora_b_layout: str = msgspec.field(default="", name="lora_B_layout")
    unsloth_fused_expert_lora: _ExpertLayout | None = None

    @cached_property
    def _ranks(self) -> Patterns:
        return Patterns(self.rank_pattern, self.r)

    @cached_property
    def _alphas(self) -> Patterns:
        return Patterns(self.alpha_pattern, self.lora_alpha)

    def rank(self, module: str) -> int:
        return int(self._ranks.value(module))

    def scaling(self, module: str) -> float:
        """Return the factor on B @ A: alpha / r, or alpha / sqrt(r) in rsLoRA (Kalajdzievski, 2023)."""
        rank = self.rank(module)
        return self._alphas.value(module) / (math.sqrt(rank) if self.use_rslora else rank)

    def leaves_out(self, module: str) -> str | None:
        """Return the setting, if any, that stops peft from loading this linear layer's factors."""
        if _selects(self.exclude_modules, module):
            return "exclude_modules"
        targets = self.target_modules
        if not targets or targets == "all-linear":
            return None
        if not _selects(targets, module):
            return "target_modules"
        layers = self.layers_to_transform
        if layers == [] or isinstance(targets, str) or module in targets:
            return None
        wanted = {str(layer) for layer in (layers if isinstance(layers, list) else [layers])}
        return "layers_to_transform" if wanted.isdisjoint(module.split(".")) else None

    def targets_parameter(self, name: str) -> bool:
        return _selects(self.target_parameters, name)

    def token_indices(self, module: str) -> list[int] | None:
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        endings = set(_endings(module))
        return next((indices[ending] for ending in indices if ending in endings), None)

    def groups_columns_by_expert(self, parameter: str) -> bool | None:
        """Return whether each expert's columns of B are contiguous, or None if the config leaves it open.

        peft interleaves the experts. Unsloth has used both orders, and has not always recorded which.
        """
        record = self.unsloth_fused_expert_lora or self.auto_mapping.unsloth_fused_expert_lora
        if not (self.lora_b_layout or record or self.auto_mapping.unsloth_fixed):
            return False
        record = record or _ExpertLayout()
        own = record.parameters.get(parameter.rpartition(".")[2], record)
        layout = own.lora_b or record.lora_b or self.lora_b_layout
        if layout not in ("", _RANK_MAJOR, _BY_EXPERT) or record.lora_a != _BY_EXPERT:
            raise UnsupportedError(UNKNOWN_ORDER)
        return layout == _BY_EXPERT if layout else None


OPTIONS = Options(
    followed=set(LoraConfig.__struct_encode_fields__),
    harmless={
        *("inference_mode", "task_type", "runtime_config", "megatron_config", "megatron_core"),
        *("bias", "layers_pattern", "modules_to_tie", "target_modules_to_tie"),  # The tensors show these.
        *("lora_dropout", "velora_config", "unsloth_training_method"),  # These matter only in training.
        # These matter only with a setting that is followed or refused.
        *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
        "qalora_group_size",
    },
    refused={
        *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
        *("monteclora_config", "use_bdlora", "use_qalora"),
    },
    version=(0, 22),
)


def read_config(files: Files) -> LoraConfig:
    values = files.json(ADAPTER_CONFIG, dict[str, Any])
    values = {name: value for name, value in values.items() if value is not None}
    if "lora_parameters" in values and "r" not in values:
        raise UnsupportedError(
            "it is an adapter for MLX; run mlx_lm.fuse, and convert the folder that it saves"
        )
    if str(kind := values.get("peft_type", "LORA")).upper() != "LORA":
        raise UnsupportedError(f"it is an adapter of the kind {kind!r:.40}; apr knows LoRA, rsLoRA and DoRA")
    if objection := OPTIONS.objection(values, values.get("peft_version")):
        raise UnsupportedError(f"{ADAPTER_CONFIG} sets {objection}, which apr does not support")
    for name in ("r", "lora_alpha"):
        if name not in values:
            raise FormatError(f"{ADAPTER_CONFIG} lacks {name!r}, so the adapter's strength is unknown")
    try:
        config = msgspec.convert(values, LoraConfig, strict=False)
    except msgspec.ValidationError as error:
        raise FormatError(f"{ADAPTER_CONFIG} is not as expected: {error}") from None
    if config.init_lora_weights not in INITS_THAT_KEEP_THE_BASE:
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


def _selects(choice: frozenset[str] | str, name: str) -> bool:
    """Match a name as peft does: a string is a regex for all of it, and a set holds its last parts."""
    if isinstance(choice, str):
        return bool(compile_pattern(choice).fullmatch(name))
    return not choice.isdisjoint(_endings(name))


def _endings(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[start:]) for start in range(len(parts)))
