"""GLM-5.3-Flash: GLM-5 with hyper-connections, no RoPE, and Kimi Delta Attention (KDA) in most layers.

In the other layers, the indexer pools the keys of a few tokens, and chooses among those pools.
"""

from collections.abc import Collection, Mapping
from typing import Any

from apr.architectures import hyper_connections
from apr.architectures.base import refusal
from apr.architectures.glm_dsa import IndexedGlm
from apr.architectures.hyper_connections import HyperConnected
from apr.architectures.keys import (
    EPSILON,
    HEADS,
    INDEXER_HEAD,
    INDEXER_TOKENS,
    KV_HEADS,
    LAYERS,
    MTP_LAYERS,
    ROTATED,
    SSM_KERNEL,
    VOCABULARY,
    WIDTH,
    Setting,
    per_layer,
    periodic,
)
from apr.architectures.rule import OneOf, Rules, tensor, under, weight
from apr.architectures.within_multimodal import WithinMultimodal
from apr.errors import FormatError
from apr.formats.huggingface.config import CONFIG, Settings
from apr.metadata.gguf_values import Keys, lookup
from apr.tensors.ops import NegativeExp, Reshape, Shape, Split
from apr.tensors.roles import Role

_POOL, _TAIL = "attention.indexer.kpool", "attention.indexer.kpool_select_tail"
_KDA_HEAD, _LOWER_BOUND = "kda.head_dim", "kda.gate_lower_bound"
_LINEAR, _INDEXED = "linear_attention", "indexed_attention"
_IS_LINEAR = {_LINEAR: True, _INDEXED: False, "full_attention": False, "deepseek_sparse_attention": False}
_BOUND, _USUAL_BOUND = "linear_lower_bound", -5.0  # of the logarithm of a step's decay
# The published config has KDA's settings in a section, under these names.
_IN_SECTION = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": _BOUND,
}
_FORGET_GATE = ("f_a_proj.weight", "f_b_proj.weight", "dt_bias", "A_log")
# llama-quantize leaves these matrices as floats, or gives them at least 8 bits.
_ROLES = {
    **dict.fromkeys(("attn_kv_a_mqa", "attn_k_b", "attn_v_b", "indexer", "ssm_"), Role.ELEMENTWISE),
    **dict.fromkeys(("attn_q_a.", "attn_q_b", "nextn.eh_proj"), Role.SENSITIVE),
}
_TOWER = 4  # the width of an empty vision tower


class Glm5Next(WithinMultimodal, HyperConnected, IndexedGlm):
    name = "glm5-next"
    model_type = "glm5_next_text"
    outer_type = "glm5_next"
    classes = ("Glm5NextForConditionalGeneration",)
    settings = {
        **IndexedGlm.settings,
        **hyper_connections.SETTINGS,
        ROTATED: Setting("qk_rope_head_dim", optional=True),
        _POOL: Setting("index_kpool"),
        _KDA_HEAD: Setting("linear_head_dim"),
        SSM_KERNEL: Setting("linear_conv_kernel_dim"),
    }
    defaults = {
        **IndexedGlm.defaults,
        **hyper_connections.DEFAULTS,
        "max_position_embeddings": 1048576,
        "q_lora_rank": 1536,
        "qk_rope_head_dim": 0,
        "qk_nope_head_dim": 256,
        "n_routed_experts": 288,
        "index_kpool": 16,
        "linear_head_dim": 128,
        "linear_num_heads": 64,
        "linear_conv_kernel_dim": 4,
        _BOUND: _USUAL_BOUND,
    }
    fixed = {
        **IndexedGlm.fixed,
        "qk_rope_head_dim": (0,),
        "index_kpool_always_select_tail": (True,),  # Without it, llama.cpp's first tokens give NaN.
    }
    followed = ("layer_types", "linear_attn_config")
    renamed = {**HyperConnected.renamed, **{f"forget_gate.{name}": name for name in _FORGET_GATE}}
    ignores_adapters = r"output\.weight|blk\.\d+\.(?:attn_|ssm_|indexer|hc_).*"
    empty_tower = {
        "vision_config": {
            **dict.fromkeys(("patch_size", "temporal_patch_size", "spatial_merge_size", "num_heads"), 1),
            **dict.fromkeys(("out_hidden_size", "projection_intermediate_size"), 1),
            "hidden_size": _TOWER,
            "depth": 0,
        }
    }
    rope_kinds = ()

    linear: list[bool]  # by layer

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        # Without a list of them, transformers makes three dense layers, whatever the config says.
        config = Settings(_with_kda_settings(config) | {"first_k_dense_replace": 3})
        super().read_config(config, shapes)
        if config.count("linear_num_heads") != self.sizes[HEADS]:
            raise refusal("linear_num_heads", config.get("linear_num_heads"), "uses 'num_attention_heads'")
        layers = self.ordinary_layers()
        self.linear = config.layer_kinds("layer_types", layers, _IS_LINEAR) or periodic(layers, 4)
        self.linear += [False] * self.sizes[MTP_LAYERS]
        if (bound := config.get(_BOUND)) is not None:
            if type(bound) not in (int, float) or not -1e30 < bound < 0:
                raise FormatError(f"{CONFIG}: {_BOUND!r} must be a negative number, found {bound!r:.60}")
            self.sizes[_LOWER_BOUND] = float(bound)

    def check_heads(self, kv_heads: int, rotated: int) -> None:
        """Check nothing, since all heads share one latent and none is rotated."""

    def check(self) -> None:
        self.check_both_kinds(self.linear[: self.ordinary_layers()])
        super().check()
        pool, tokens = self.sizes[_POOL], self.sizes[INDEXER_TOKENS]
        if pool < 2 or tokens % pool:
            raise FormatError(
                f"expected an index_kpool above 1 that divides the index_topk, found {pool} and {tokens}"
            )

    def first_with_attention(self) -> int:
        return self.linear.index(False)

    def layer_rules(self, layer: int) -> Rules:
        if layer < self.ordinary_layers():
            yield from self.hyper_connections(Role.ELEMENTWISE)
        yield from _with_roles(super().layer_rules(layer))

    def attention(self, layer: int) -> Rules:
        if self.linear[layer]:
            return under("", "self_attn.", self._delta_attention())
        return super().attention(layer)

    def _delta_attention(self) -> Rules:
        width, heads, head, kernel = (self.sizes[key] for key in (WIDTH, HEADS, _KDA_HEAD, SSM_KERNEL))
        inner = heads * head
        shape, apart, joined = (1, inner, 1, kernel), [], []
        for index, part in enumerate("qkv"):
            yield weight(f"attn_{part}", f"{part}_proj", (inner, width))
            name, reshape = f"ssm_conv1d_{part}", Reshape(shape[1:], shape)
            apart.append(weight(name, f"{part}_conv1d", shape, reshape))
            joined.append(weight(name, "conv1d", shape, Split(index, (inner,) * 3), reshape))
        yield OneOf(apart, joined)
        for gate in "fg":  # The gates for forgetting and for the output have low rank.
            yield weight(f"ssm_{gate}_a", f"{gate}_a_proj", (head, width))
            yield weight(f"ssm_{gate}_b", f"{gate}_b_proj", (inner, head))
        yield weight("ssm_beta", "b_proj", (heads, width))
        yield tensor("ssm_a", "A_log", (heads,), NegativeExp())
        yield tensor("ssm_dt.bias", "dt_bias", (inner,))
        yield self.norm("ssm_norm", "o_norm", head)
        yield weight("attn_output", "o_proj", (width, inner))

    def indexer(self) -> Rules:
        head = self.sizes[INDEXER_HEAD]
        yield from super().indexer()
        for part, shape in (("gate", (head, self.sizes[WIDTH])), ("ape", (self.sizes[_POOL], head))):
            yield tensor(f"indexer_compressor_{part}.weight", f"index_kpool_compress_{part}", shape)

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        return super().more_keys(keys, config) | {
            KV_HEADS: [0 if linear else 1 for linear in self.linear],
            VOCABULARY: self.sizes[VOCABULARY],
            _TAIL: True,
            EPSILON: 1e-6,  # of the indexer's norm
        }

    def read_keys(self, keys: Keys, shown: Mapping[str, int]) -> None:
        super().read_keys(keys, shown)
        self.linear = [not heads for heads in per_layer(keys, KV_HEADS, int, self.sizes[LAYERS])]

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        linear = self.linear[: self.ordinary_layers()]
        return super().config(keys, tensors) | {
            "layer_types": [_LINEAR if each else _INDEXED for each in linear],
            "linear_num_heads": self.sizes[HEADS],
            _BOUND: lookup(keys, _LOWER_BOUND, float, None),
        }

    def tower_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {
            "patch_embed.proj.weight": (_TOWER, 3, 1, 1, 1),
            **dict.fromkeys(("patch_embed.proj.bias", "post_layernorm.weight"), (_TOWER,)),
            "downsample.weight": (1, _TOWER, 1, 1),
            "downsample.bias": (1,),
            **{f"merger.{part}proj.weight": (1, 1) for part in ("", "gate_", "up_", "down_")},
            **{f"merger.post_projection_norm.{part}": (1,) for part in ("weight", "bias")},
        }
        return {f"visual.{name}": shape for name, shape in shapes.items()}


def _with_kda_settings(config: Settings) -> dict[str, Any]:
    """Return the config's values, in which those of the published section take precedence."""
    section = config.section("linear_attn_config")
    values = config.values | {name: section[own] for own, name in _IN_SECTION.items() if own in section}
    if config.get("linear_attn_config") is not None and section.get("safe_gate", True):
        return values | {_BOUND: _USUAL_BOUND} if values.get(_BOUND) is None else values
    return values


def _with_roles(rules: Rules) -> Rules:
    for rule in rules:
        if isinstance(rule, OneOf):
            yield OneOf(*map(_with_roles, rule.ways))
        else:
            roles = (role for start, role in _ROLES.items() if rule.gguf.startswith(start))
            yield rule._replace(role=next(roles, rule.role))
