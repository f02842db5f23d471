"""Mixtral, which GGUF stores as a Llama with experts."""

from typing import Any

from apr.architectures import experts
from apr.architectures.decoder import Decoder
from apr.architectures.keys import CONTEXT, EXPERTS, EXPERTS_USED, INNER, WIDTH, Setting
from apr.architectures.llama import LlamaLike
from apr.architectures.rule import OneOf, Rules, weight
from apr.architectures.windows import refuse_window
from apr.formats.huggingface.config import Settings


class Mixtral(LlamaLike):
    name = "llama"
    model_type = "mixtral"
    classes = ("MixtralForCausalLM",)
    settings = {
        **Decoder.settings,
        EXPERTS: Setting("num_local_experts"),
        EXPERTS_USED: Setting("num_experts_per_tok"),
    }
    defaults = {
        **Decoder.defaults,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rope_theta": 1e6,
    }
    qkv_bias = output_bias = mlp_bias = "never"

    def feed_forward(self, layer: int) -> Rules:
        """The published checkpoints call the module block_sparse_moe, and transformers calls it mlp."""
        count, inner, width = (self.sizes[key] for key in (EXPERTS, INNER, WIDTH))
        routers = ("block_sparse_moe.gate", "mlp.gate")
        yield OneOf(*([weight("ffn_gate_inp", router, (count, width))] for router in routers))
        yield OneOf(
            experts.apart("block_sparse_moe.experts", ("w1", "w3", "w2"), count, inner, width),
            experts.fused("mlp.experts.gate_up_proj", "mlp.experts.down_proj", count, inner, width),
        )

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        refuse_window(config, self.sizes[CONTEXT])
        return super().more_keys(keys, config)
