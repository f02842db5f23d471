"""The language models of Qwen3-VL, dense or with experts.

They are Qwen3 with M-RoPE, and with image features added to the first layers (DeepStack). Neither changes
the result for a text, so they come back as Qwen3.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from apr.architectures import experts
from apr.architectures.decoder import Decoder
from apr.architectures.keys import EXPERT_INNER, EXPERTS, WIDTH, per_layer
from apr.architectures.mrope import SECTIONS, checked_sections, interleaved_counts
from apr.architectures.qwen3moe import Qwen3Mixture
from apr.architectures.rope import rope_settings
from apr.architectures.rule import OneOf, Rule
from apr.errors import FormatError
from apr.formats.huggingface.config import CONFIG, Settings
from apr.metadata.gguf_values import Keys
from apr.tensors.ops import Transpose
from apr.tokenizers.traits import TokenizerTraits

DEEPSTACK = "deepstack_visual_indexes"
USUAL_DEEPSTACK = [8, 16, 24]
_USUAL_SECTIONS = [24, 20, 20]
_STACKS = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


class Qwen3VlLike(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Decoder.defaults,
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
    }
    outer_defaults = {"tie_word_embeddings": False}
    head_norms = True
    tokenizer = TokenizerTraits(default_class="Qwen2Tokenizer")

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        rope, pairs = rope_settings(config), self.rotated() // 2
        if config.get("model_type") != self.model_type:  # A restored config has no sections.
            checked_sections(rope.get("mrope_section", _USUAL_SECTIONS), pairs, rope.number("rope_theta"))
        layers = Settings(self.outer.section("vision_config")).get(DEEPSTACK, USUAL_DEEPSTACK)
        if not isinstance(layers, list):
            raise FormatError(f"{CONFIG}: {DEEPSTACK!r} must be a list, found {layers!r:.60}")
        return keys | {SECTIONS: [*interleaved_counts(pairs), 0], "n_deepstack_layers": len(layers)}

    def rope_config(self, keys: Keys) -> dict[str, Any]:
        config = super().rope_config(keys)
        checked_sections(per_layer(keys, SECTIONS, int, 4)[:3], self.rotated() // 2, config["rope_theta"])
        return config


class Qwen3Vl(Qwen3VlLike):
    name = "qwen3vl"
    model_type = "qwen3"
    classes = ("Qwen3ForCausalLM", "Qwen3VLForConditionalGeneration", "Qwen3VLModel")
    defaults = {**Qwen3VlLike.defaults, "num_key_value_heads": 32, "head_dim": 128}
    fixed = {**Decoder.fixed, "attention_bias": (False,)}


class Qwen3VlMoe(Qwen3VlLike, Qwen3Mixture):
    name = "qwen3vlmoe"
    classes = ("Qwen3MoeForCausalLM", "Qwen3VLMoeForConditionalGeneration", "Qwen3VLMoeModel")
    defaults = {
        **Qwen3VlLike.defaults,
        "num_key_value_heads": 16,
        "intermediate_size": 5632,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 4,
    }

    shapes: Mapping[str, tuple[int, ...]] = {}  # of the checkpoint's tensors

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        self.shapes = shapes

    def routed_experts(self, layer: int) -> OneOf:
        """Accept stacks of [in, out] matrices too, as published. transformers tells them by their shape."""

        def oriented(rule: Rule) -> Rule:
            (shape,), found = rule.source_shapes(), self.shapes.get(f"layers.{layer}.{rule.sources[0]}")
            return rule if found in (shape, None) else rule._replace(ops=(Transpose(), *rule.ops))

        stacks = experts.fused(*_STACKS, *(self.sizes[key] for key in (EXPERTS, EXPERT_INNER, WIDTH)))
        apart, *_ = super().routed_experts(layer).ways
        return OneOf(apart, map(oriented, stacks))
