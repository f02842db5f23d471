"""GLM-5, with DeepSeek's sparse attention (DSA): an indexer chooses the tokens that a query attends to."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from apr.architectures.base import refusal
from apr.architectures.deepseek2 import DeepSeek
from apr.architectures.glm4moe_lite import LatentGlm
from apr.architectures.keys import INDEXER_HEAD, INDEXER_HEADS, INDEXER_TOKENS, WIDTH, Setting
from apr.architectures.latent_attention import Q_RANK
from apr.architectures.layer_patterns import INDEXER_LAYERS, layers_with_indexer
from apr.architectures.rule import OneOf, Rules, under, weight
from apr.errors import FormatError
from apr.formats.huggingface.config import Settings
from apr.metadata.gguf_values import Keys
from apr.tensors.roles import Role

_TYPES, _PATTERN = "indexer_types", "index_topk_pattern"
_PERIOD, _OFFSET = "index_topk_freq", "index_skip_topk_offset"
_HAS_INDEXER = {"full": True, "shared": False, "F": True, "S": False}


class IndexedGlm(LatentGlm):
    """The GLM models whose latent attention has indexers."""

    settings: ClassVar[Mapping[str, Setting]] = {
        **LatentGlm.settings,
        Q_RANK: Setting("q_lora_rank"),
        INDEXER_HEADS: Setting("index_n_heads"),
        INDEXER_HEAD: Setting("index_head_dim"),
        INDEXER_TOKENS: Setting("index_topk"),
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        **LatentGlm.defaults,
        "q_lora_rank": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
    }
    followed: ClassVar[tuple[str, ...]] = (_TYPES, _PATTERN, _PERIOD, _OFFSET)

    indexed: list[bool]  # by ordinary layer: whether it has an indexer, or uses the choice of the one before

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        layers, pattern = self.ordinary_layers(), config.get(_PATTERN)
        spelled = Settings({_PATTERN: list(pattern) if isinstance(pattern, str) else pattern})
        period = config.count(_PERIOD, 1)
        offset = 0 if config.get(_OFFSET) == 0 else config.count(_OFFSET, 2)
        self.indexed = (
            config.layer_kinds(_TYPES, layers, _HAS_INDEXER)
            or spelled.layer_kinds(_PATTERN, layers, _HAS_INDEXER)
            or [max(layer - offset + 1, 0) % period == 0 for layer in range(layers)]
        )

    def check(self) -> None:
        super().check()
        if not self.indexed[self.first_with_attention()]:
            raise FormatError(
                f"its first sparse layer has no indexer, and none before it to share ({_TYPES!r})"
            )

    def first_with_attention(self) -> int:
        return 0

    def attention(self, layer: int) -> Rules:
        yield from super().attention(layer)
        indexer = under("", "self_attn.indexer.", self.indexer())
        is_needed = layer < len(self.indexed) and self.indexed[layer]
        yield from indexer if is_needed else [OneOf([], indexer)]  # llama.cpp loads an unused one too.

    def indexer(self) -> Rules:
        heads, head, width = (self.sizes[key] for key in (INDEXER_HEADS, INDEXER_HEAD, WIDTH))
        yield weight("indexer.attn_q_b", "wq_b", (heads * head, self.sizes[Q_RANK]))
        yield weight("indexer.attn_k", "wk", (head, width), role=Role.KEY)  # llama-quantize goes by the name.
        yield weight("indexer.k_norm", "k_norm", (head,), bias="always")
        yield weight("indexer.proj", "weights_proj", (heads, width))

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        return super().more_keys(keys, config) | {INDEXER_LAYERS: self.indexed}

    def read_keys(self, keys: Keys, shown: Mapping[str, int]) -> None:
        super().read_keys(keys, shown)
        self.indexed = layers_with_indexer(self.name, keys)

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        return super().config(keys, tensors) | {_TYPES: ["full" if own else "shared" for own in self.indexed]}


class GlmDsa(IndexedGlm, DeepSeek):
    name = "glm-dsa"
    model_type = "glm_moe_dsa"
    classes = ("GlmMoeDsaForCausalLM",)
    aliases = {**LatentGlm.aliases, "num_experts": "n_routed_experts"}
    fixed = {**DeepSeek.fixed, "mlp_bias": (False,)}
    ignores_adapters = rf"{DeepSeek.ignores_adapters}|.*\.indexer\..*"
    rope_kinds = ("default",)  # Here llama.cpp does not read the key that DeepSeek's YaRN needs.

    def check(self) -> None:
        super().check()
        check_indexer_head(self.sizes[INDEXER_HEAD], self.rotated())


def check_indexer_head(head: int, rotated: int) -> None:
    """Raise unless an indexer's head suits RoPE, and the Hadamard transform that llama.cpp applies to it."""
    if head < max(rotated, 64) or head.bit_count() > 1:
        raise refusal("index_head_dim", head, "needs a power of two, of at least 64 and 'qk_rope_head_dim'")
