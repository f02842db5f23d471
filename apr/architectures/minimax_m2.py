"""MiniMax-M2: experts in every layer, chosen with a bias, and norms over all heads of Q and K at once."""

from collections.abc import Collection, Mapping
from typing import Any

from apr.architectures import experts
from apr.architectures.decoder import Decoder
from apr.architectures.keys import EXPERT_INNER, EXPERTS, GATING, HEAD, HEADS, INNER, KV_HEADS, SIGMOID, WIDTH
from apr.architectures.partial_rotary import PartialRotary
from apr.architectures.rule import OneOf, Rules, tensor, weight
from apr.formats.huggingface.config import Settings
from apr.metadata.gguf_values import Keys

_MODULES = "block_sparse_moe", "mlp"  # as published, and in transformers


class MiniMaxM2(PartialRotary):
    name = "minimax-m2"
    model_type = "minimax_m2"
    classes = ("MiniMaxM2ForCausalLM",)
    settings = {**Decoder.settings, **experts.SETTINGS}
    defaults = {
        **Decoder.defaults,
        "max_position_embeddings": 196608,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "rope_theta": 5e6,
    }
    aliases = {"num_experts": "num_local_experts"}
    followed = ("rotary_dim",)
    harmless = ("router_jitter_noise",)  # for training
    needs_output = True

    @classmethod
    def known_settings(cls, values: Mapping[str, Any]) -> Settings:
        """Take the share of a head that rotates from `rotary_dim`, unless the config states that share."""
        config = super().known_settings(values)
        if config.get("rotary_dim") is None:
            return config
        share = config.count("rotary_dim") / config.count("head_dim")
        return super().known_settings({"partial_rotary_factor": share, **values})

    def attention(self, layer: int) -> Rules:
        yield from super().attention(layer)
        for part, heads in (("q", HEADS), ("k", KV_HEADS)):
            yield self.norm(
                f"attn_{part}_norm", f"self_attn.{part}_norm", self.sizes[heads] * self.sizes[HEAD]
            )

    def feed_forward(self, layer: int) -> Rules:
        count, inner, width = (self.sizes[key] for key in (EXPERTS, INNER, WIDTH))

        def router(module: str) -> Rules:
            yield weight("ffn_gate_inp", f"{module}.gate", (count, width))
            yield tensor("exp_probs_b.bias", f"{module}.e_score_correction_bias", (count,))

        yield OneOf(*map(router, _MODULES))
        yield experts.numbered("block_sparse_moe.experts", "mlp.experts", count, inner, width)

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        return keys | {EXPERT_INNER: self.sizes[INNER], GATING: SIGMOID}

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        return super().config(keys, tensors) | {"rotary_dim": self.rotated()}
