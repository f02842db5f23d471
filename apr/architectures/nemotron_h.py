"""Nemotron-H and Nemotron 3. Each layer is a single block: Mamba-2, attention, an MLP or experts.

Attention has no RoPE. The MLPs and the experts have no gate, and square a ReLU.
"""

from collections.abc import Collection, Mapping
from typing import Any

from apr.architectures import mamba2
from apr.architectures.decoder import Decoder
from apr.architectures.deepseek_moe import GROUPS, GROUPS_USED, NORMALIZED, SCALE, check_groups, needed_groups
from apr.architectures.keys import (
    EPSILON,
    EXPERT_INNER,
    EXPERTS,
    EXPERTS_USED,
    HEAD,
    INNER,
    KV_HEADS,
    LAYERS,
    RMS_EPSILON,
    SHARED_INNER,
    SSM_GROUPS,
    SSM_HEADS,
    SSM_INNER,
    SSM_KERNEL,
    SSM_STATE,
    VOCABULARY,
    WIDTH,
    Setting,
    as_key,
    per_layer,
)
from apr.architectures.rule import OneOf, Rule, Rules, tensor, under, weight
from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import CONFIG, Settings
from apr.metadata.gguf_values import Keys, lookup
from apr.tensors.ops import Stack

# The letters of hybrid_override_pattern, and the words for them in layers_block_type.
_MAMBA, _ATTENTION, _MLP, _MIXTURE = "M*-E"
_WORDS = {_MAMBA: "linear_attention", _ATTENTION: "full_attention", _MLP: "mlp", _MIXTURE: "moe"}
_LETTERS = {word: letter for letter, word in _WORDS.items()} | {"mamba": _MAMBA, "attention": _ATTENTION}
_PATTERN, _BLOCK_TYPES = "hybrid_override_pattern", "layers_block_type"
_LATENT = "moe_latent_size"
_OF_EXPERTS = {
    EXPERTS: Setting("n_routed_experts"),
    EXPERTS_USED: Setting("num_experts_per_tok"),
    EXPERT_INNER: Setting("moe_intermediate_size"),
    SHARED_INNER: Setting("moe_shared_expert_intermediate_size"),
    SCALE: Setting("routed_scaling_factor", float),
    NORMALIZED: Setting("norm_topk_prob", bool),
    GROUPS: Setting("n_group"),
    GROUPS_USED: Setting("topk_group"),
    _LATENT: Setting(_LATENT, optional=True),
}


class NemotronH(Decoder):
    name = model_type = "nemotron_h"
    classes = ("NemotronHForCausalLM",)
    settings = {
        **Decoder.settings,
        RMS_EPSILON: Setting("layer_norm_epsilon", float),
        SSM_KERNEL: Setting("conv_kernel"),
        SSM_STATE: Setting("ssm_state_size"),
        SSM_GROUPS: Setting("n_groups"),
        SSM_HEADS: Setting("mamba_num_heads"),
        **_OF_EXPERTS,
    }
    defaults = {
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": False,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 21504,
        "conv_kernel": 4,
        "ssm_state_size": 128,
        "n_groups": 8,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "norm_topk_prob": True,
    }
    aliases = {
        "layer_types": _BLOCK_TYPES,
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_conv_bias": "use_conv_bias",
    }
    fixed = {
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu", "swish"),
        "use_conv_bias": (True,),
        "use_bias": (False,),
        "mlp_bias": (False,),
    }
    followed = (_PATTERN, _BLOCK_TYPES, "time_step_limit")
    harmless = (
        *("attention_bias", "mamba_proj_bias", "expand", "mamba_expand", "n_shared_experts"),  # never read
        *("use_mamba_kernels", "chunk_size", "mamba_chunk_size", "mamba_ssm_cache_dtype", "residual_in_fp32"),
        *("num_logits_to_keep", "moe_shared_expert_overlap"),
        *("num_nextn_predict_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern"),
        # for training
        *("time_step_min", "time_step_max", "time_step_floor", "mamba_dt_min", "mamba_dt_max"),
        *("mamba_dt_init_floor", "hidden_dropout", "rescale_prenorm_residual"),
    )
    measured = {VOCABULARY: ("embeddings.weight", 0), WIDTH: ("embeddings.weight", 1)}
    prefix = "backbone."
    embedding = "embeddings"
    rope_kinds = ()
    ignores_adapters = r".*\.ffn_latent_(?:down|up)\.weight"
    permutes_heads = True  # Without RoPE that changes nothing, but llama.cpp's converter does it.
    residual_writers = dict.fromkeys(("mixer.out_proj", "mixer.o_proj", "mixer.down_proj"), "norm")

    pattern: str  # a letter for each layer

    def short_name(self, name: str) -> str:
        return super().short_name(name.removeprefix("model."))  # transformers' prefix in memory

    def implied(self, key: str) -> Any:
        return {GROUPS: 1, GROUPS_USED: 1, SCALE: 1.0}.get(key) or super().implied(key)

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.pattern = _pattern_of(config)
        super().read_config(Settings(config.values | {"num_hidden_layers": len(self.pattern)}), shapes)
        self.sizes[SSM_INNER] = self.sizes[SSM_HEADS] * config.count("mamba_head_dim")
        self._set_kind()

    def _set_kind(self) -> None:
        """Choose llama.cpp's architecture. It keeps the size of an expert where an MLP's would be."""
        if _MIXTURE in self.pattern:
            self.name, self.sizes[INNER] = "nemotron_h_moe", self.sizes[EXPERT_INNER]
        else:
            self.sizes = {key: size for key, size in self.sizes.items() if key not in _OF_EXPERTS}

    def check(self) -> None:
        super().check()
        mamba2.check_sizes(self.sizes, self.sizes[SSM_INNER])
        if _MIXTURE in self.pattern:
            check_groups(self.sizes)
        if {_MLP, _MIXTURE} <= set(self.pattern) or not {_MAMBA, _ATTENTION} <= set(self.pattern):
            raise UnsupportedError(
                f"its layers are {self.pattern!r}, but llama.cpp needs both Mamba ({_MAMBA}) and attention "
                f"({_ATTENTION}), and not both MLPs ({_MLP}) and experts ({_MIXTURE})"
            )

    def final_norm(self) -> Rule:
        return self.norm("output_norm", "norm_f")

    def layer_rules(self, layer: int) -> Rules:
        kinds = {_MAMBA: self._mamba, _ATTENTION: self._attention, _MLP: self._dense, _MIXTURE: self._mixture}
        yield self.norm("attn_norm", "norm")
        yield from under("", "mixer.", kinds[self.pattern[layer]]())

    def _mamba(self) -> Rules:
        return mamba2.rules(self.sizes, self.sizes[SSM_INNER])

    def _attention(self) -> Rules:
        for rule in self.projections(self.sizes[HEAD], self.sizes[KV_HEADS]):
            yield rule._replace(sources=(rule.sources[0].removeprefix("self_attn."),))

    def _dense(self, size: str = INNER, suffix: str = "") -> Rules:
        inner, width = self.sizes[size], self.sizes[WIDTH]
        yield weight(f"ffn_up{suffix}", "up_proj", (inner, width))
        yield weight(f"ffn_down{suffix}", "down_proj", (width, inner))

    def _mixture(self) -> Rules:
        count, inner, width = (self.sizes[key] for key in (EXPERTS, EXPERT_INNER, WIDTH))
        yield weight("ffn_gate_inp", "gate", (count, width))
        yield tensor("exp_probs_b.bias", "gate.e_score_correction_bias", (count,))
        yield from under("", "shared_experts.", self._dense(SHARED_INNER, "_shexp"))
        if latent := self.sizes[_LATENT]:  # The routed experts then work on shorter vectors.
            yield weight("ffn_latent_down", "fc1_latent_proj", (latent, width))
            yield weight("ffn_latent_up", "fc2_latent_proj", (width, latent))
        size = latent or width
        for part, shape in (("up", (count, inner, size)), ("down", (count, size, inner))):
            apart = weight(f"ffn_{part}_exps", f"experts.{{}}.{part}_proj", shape, Stack(count))
            yield OneOf([apart], [tensor(apart.gguf, f"experts.{part}_proj", shape)])

    def left_out(self) -> dict[str, str]:
        return super().left_out() | {r"mtp\..*": "for multi-token prediction"}

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        """List the sizes by layer. To llama.cpp, a layer with neither KV heads nor an MLP is Mamba."""
        mamba2.check_time_step(config)
        return keys | {
            **(needed_groups(keys) if _MIXTURE in self.pattern else {}),
            KV_HEADS: [keys[KV_HEADS] if kind == _ATTENTION else 0 for kind in self.pattern],
            INNER: [keys[INNER] if kind in (_MLP, _MIXTURE) else 0 for kind in self.pattern],
            EPSILON: keys[RMS_EPSILON],
            VOCABULARY: self.sizes[VOCABULARY],
        }

    @classmethod
    def restores(cls, keys: Keys) -> bool:
        return True

    def read_keys(self, keys: Keys, shown: Mapping[str, int]) -> None:
        self.set_size(LAYERS, lookup(keys, LAYERS, int))
        kv_heads, inner = (per_layer(keys, key, int, self.sizes[LAYERS]) for key in (KV_HEADS, INNER))
        has_experts = lookup(keys, EXPERTS, int, 0) > 0
        self.pattern = "".join(
            (_MIXTURE if has_experts else _MLP) if size else _ATTENTION if heads else _MAMBA
            for heads, size in zip(kv_heads, inner, strict=True)
        )
        single = {KV_HEADS: max([1, *kv_heads]), INNER: max([1, *inner])}
        unused = {} if has_experts else {key: kind(1) for key, (_, kind, _) in _OF_EXPERTS.items()}
        stand_ins = {key: as_key(value) for key, value in (single | unused).items()}
        super().read_keys({RMS_EPSILON: as_key(lookup(keys, EPSILON, float))} | keys | stand_ins, shown)
        self.sizes[SSM_INNER] = lookup(keys, SSM_INNER, int)
        self._set_kind()

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        config = super().config(keys, tensors) | {
            _BLOCK_TYPES: [_WORDS[kind] for kind in self.pattern],
            "mamba_head_dim": self.sizes[SSM_INNER] // self.sizes[SSM_HEADS],
        }
        return config | {_LATENT: self.sizes.get(_LATENT) or None}


def _pattern_of(config: Settings) -> str:
    listed = config.get(_BLOCK_TYPES)
    if isinstance(listed, list):
        return "".join(config.layer_kinds(_BLOCK_TYPES, len(listed), _LETTERS) or ())
    pattern = config.get(_PATTERN)
    if listed is not None or not isinstance(pattern, str) or not set(pattern) <= _WORDS.keys():
        raise FormatError(
            f"{CONFIG} must list its layers in {_BLOCK_TYPES!r}, or spell them in {_PATTERN!r} with "
            f"{' '.join(_WORDS)}, found {pattern if listed is None else listed!r:.60}"
        )
    return pattern
