"""Qwen3's mixtures of experts."""

from typing import Any

from apr.architectures import experts
from apr.architectures.decoder import Decoder
from apr.architectures.keys import CONTEXT, EXPERT_INNER, EXPERTS, EXPERTS_USED, WIDTH, Setting
from apr.architectures.rule import Rules, weight
from apr.architectures.windows import refuse_window
from apr.formats.huggingface.config import Settings


class Qwen3Moe(Decoder):
    name = "qwen3moe"
    model_type = "qwen3_moe"
    classes = ("Qwen3MoeForCausalLM",)
    settings = {
        **Decoder.settings,
        EXPERTS: Setting("num_experts"),
        EXPERTS_USED: Setting("num_experts_per_tok"),
        EXPERT_INNER: Setting("moe_intermediate_size"),
    }
    defaults = {
        **Decoder.defaults,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }
    fixed = {
        **Decoder.fixed,
        "attention_bias": (False,),
        "norm_topk_prob": (True,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    }
    # transformers 5 saves the count of experts under another name.
    measured = {**Decoder.measured, EXPERTS: ("layers.0.mlp.gate.weight", 0)}
    head_norms = True

    def feed_forward(self, layer: int) -> Rules:
        count, inner, width = (self.sizes[key] for key in (EXPERTS, EXPERT_INNER, WIDTH))
        yield weight("ffn_gate_inp", "mlp.gate", (count, width))
        yield experts.routed("mlp.experts", count, inner, width)

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        if config.flag("use_sliding_window"):
            refuse_window(config, self.sizes[CONTEXT])
        return keys
