"""The language model of Mistral Small 4: DeepSeek's, with softmax routing and queries scaled by position."""

from collections.abc import Collection
from typing import Any

from apr.architectures.base import refusal
from apr.architectures.deepseek2 import DeepSeek
from apr.architectures.keys import CONTEXT, SOFTMAX, as_key
from apr.architectures.rope import rope_settings, with_usual_rope
from apr.architectures.rule import OneOf
from apr.formats.huggingface.config import Settings
from apr.metadata.gguf_values import Keys, lookup
from apr.tokenizers.traits import TokenizerTraits

_TEMPERATURE, _STEP = "attention.temperature_scale", "attention.temperature_length"
_BETA, _ORIGINAL, _SHARE = "llama_4_scaling_beta", "original_max_position_embeddings", "partial_rotary_factor"
_USUAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, _ORIGINAL: 8192, _BETA: 0.1}
_USUAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0}


class Mistral4(DeepSeek):
    name = model_type = "mistral4"
    classes = ("Mistral4ForCausalLM", "Mistral3ForConditionalGeneration")
    defaults = {
        **DeepSeek.defaults,
        "max_position_embeddings": 1048576,
        "intermediate_size": 12288,
        "q_lora_rank": 1024,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 4,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
    }
    fixed = {**DeepSeek.fixed, "rope_interleave": (True,)}
    outer_defaults = {"tie_word_embeddings": True}
    rope_kinds = ("yarn",)  # With plain RoPE, transformers fails.
    gating = SOFTMAX
    tokenizer = TokenizerTraits()

    def routed_experts(self, count: int, inner: int, width: int) -> OneOf:
        """Accept only stacked experts, since transformers loads no others in this family."""
        _, *stacked = super().routed_experts(count, inner, width).ways
        return OneOf(*stacked)

    def rope_keys(self, config: Settings) -> Keys:
        """Return RoPE's keys. Here `partial_rotary_factor` must equal `qk_rope_head_dim` / the head size."""
        rope = rope_settings(with_usual_rope(config, _USUAL_ROPE))
        head = self.rotated() + config.count("qk_nope_head_dim")
        if rope.get(_SHARE) is not None and int(head * rope.number(_SHARE)) != self.rotated():
            raise refusal(_SHARE, rope.get(_SHARE), "rotates the dimensions of 'qk_rope_head_dim'")
        keys = super().rope_keys(Settings({"rope_parameters": rope.values | {_SHARE: 1}}))
        if rope.get(_BETA) == 0:
            return keys
        step = rope.count(_ORIGINAL, self.sizes[CONTEXT])
        return keys | {_TEMPERATURE: as_key(rope.number(_BETA)), _STEP: as_key(step)}

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        config = super().config(keys, tensors)
        rope = (config.pop("rope_scaling") or {}) | {"rope_theta": config.pop("rope_theta")}
        return config | {"rope_parameters": rope | {_BETA: lookup(keys, _TEMPERATURE, float, 0.0)}}
