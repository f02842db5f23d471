"""Nomic's embedding models: BERT with RoPE and a gated MLP, and with no biases in its matrices."""

from collections.abc import Mapping
from typing import Any

from apr.architectures.encoder import Encoder
from apr.architectures.keys import CONTEXT, HEAD, HEADS, INNER, LAYERS, VALUE_HEAD, VOCABULARY, WIDTH
from apr.architectures.rope import OUTER_SETTINGS, Support, export_rope, rope_settings
from apr.architectures.rule import Rules, under, weight
from apr.formats.huggingface.config import Files, Settings
from apr.tensors.roles import Role
from apr.tokenizers.traits import TokenizerTraits


class NomicBert(Encoder):
    name = "nomic-bert"
    model_type = "nomic_bert"
    classes = ("NomicBertModel",)
    defaults = {
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 2,
        "rope_theta": 1000.0,
    }
    # The names in the model's own code, with which it was first published.
    aliases = {
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "layer_norm_epsilon": "layer_norm_eps",
        "rotary_emb_base": "rope_theta",
    }
    fixed = {
        "hidden_act": ("silu", "swish"),
        "is_causal": (False,),
        "activation_function": ("swiglu",),
        "causal": (False,),
        "prenorm": (False,),
        "rotary_emb_fraction": (1,),
        "rotary_emb_interleaved": (False,),
        "rotary_emb_scale_base": (None,),
    }
    followed = OUTER_SETTINGS
    # The shapes of the tensors are checked against heads that fill the width.
    harmless = ("head_dim", "hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout")
    measured = {
        VOCABULARY: ("embeddings.word_embeddings.weight", 0),
        WIDTH: ("embeddings.word_embeddings.weight", 1),
        INNER: ("encoder.layers.0.mlp.fc11.weight", 0),
    }
    prefix = "nomic_bert."
    tokenizer = TokenizerTraits(default_class="BertTokenizer", has_token_types=True)

    token_types: int

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        self.token_types = config.count("type_vocab_size")

    def rules(self) -> Rules:
        width, types = self.sizes[WIDTH], "embeddings.token_type_embeddings"
        yield weight("token_embd", "embeddings.word_embeddings", (self.sizes[VOCABULARY], width))
        yield weight("token_types", types, (self.token_types, width), role=Role.ELEMENTWISE)
        yield weight("token_embd_norm", "emb_ln", (width,), bias="always")
        for layer in range(self.sizes[LAYERS]):
            yield from under(f"blk.{layer}.", f"encoder.layers.{layer}.", self._layer_rules())

    def _layer_rules(self) -> Rules:
        width, inner = self.sizes[WIDTH], self.sizes[INNER]
        yield weight("attn_qkv", "attn.Wqkv", (3 * width, width))
        yield weight("attn_output", "attn.out_proj", (width, width))
        yield weight("attn_output_norm", "norm1", (width,), bias="always")
        yield weight("ffn_up", "mlp.fc11", (inner, width))
        yield weight("ffn_gate", "mlp.fc12", (inner, width))
        yield weight("ffn_down", "mlp.fc2", (width, inner))
        yield weight("layer_output_norm", "norm2", (width,), bias="always")

    def keys(self, config: Settings, files: Files) -> dict[str, Any]:
        rope, head = rope_settings(config), self.sizes[WIDTH] // self.sizes[HEADS]
        if rope.get("rope_type") == "dynamic":  # It scales only texts that are longer than the context.
            config = Settings({"rope_parameters": rope.values | {"rope_type": "default"}})
        plain = Support(("default",), (), has_divisors=False)
        keys = super().keys(config, files) | {HEAD: head, VALUE_HEAD: head}
        return keys | export_rope(config, plain, head, head, self.sizes[CONTEXT]).keys
