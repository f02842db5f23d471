"""ModernBERT, for embeddings or, with a classifier, for reranking. Most layers attend to a window."""

from collections.abc import Mapping
from typing import Any

from apr.architectures.base import refusal
from apr.architectures.classifier import label_names
from apr.architectures.encoder import Encoder
from apr.architectures.keys import EPSILON, INNER, LAYERS, VOCABULARY, WIDTH, WINDOW, Setting
from apr.architectures.layer_patterns import WINDOW_PATTERN
from apr.architectures.pooling import POOLING_TYPES
from apr.architectures.rope import BASE, rope_settings
from apr.architectures.rule import Rules, under, weight
from apr.architectures.windows import IS_SLIDING, LOCAL_BASE, split_rope
from apr.formats.huggingface.config import Files, Settings
from apr.tokenizers.traits import TokenizerTraits

_PERIOD = "global_attn_every_n_layers"


class ModernBert(Encoder):
    name = "modern-bert"
    model_type = "modernbert"
    classes = tuple(f"ModernBert{head}" for head in ("Model", "ForMaskedLM", "ForSequenceClassification"))
    settings = {**Encoder.settings, EPSILON: Setting("norm_eps", float), WINDOW: Setting("local_attention")}
    defaults = {
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "intermediate_size": 1152,
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "local_attention": 128,
        _PERIOD: 3,
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
        "hidden_activation": "gelu",
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
    }
    fixed = {
        "hidden_activation": ("gelu", "gelu_pytorch_tanh", "gelu_new", "silu"),
        "classifier_activation": ("gelu", "silu", "tanh"),
        "classifier_pooling": ("cls", "mean"),
        "rope_scaling": (None,),
        **dict.fromkeys(
            ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias", "is_causal"), (False,)
        ),
    }
    followed = ("layer_types", "rope_parameters")
    harmless = (
        *("embedding_dropout", "mlp_dropout", "classifier_dropout", "initializer_cutoff_factor"),
        *("decoder_bias", "sparse_prediction", "sparse_pred_ignore_index"),  # for masked language modelling
        "deterministic_flash_attn",
    )
    refused = ("sliding_window", "head_dim")  # transformers would take these for the window and for RoPE.
    measured = {
        VOCABULARY: ("embeddings.tok_embeddings.weight", 0),
        WIDTH: ("embeddings.tok_embeddings.weight", 1),
    }
    unprefixed = ("head.", "classifier.")
    tokenizer = TokenizerTraits(splitting_rule="modern-bert", allows_stripping=True)

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        if "SequenceClassification" in str(config.get("architectures")):
            self.labels = label_names(config, shapes.get("classifier.weight", ()))

    def rules(self) -> Rules:
        width = self.sizes[WIDTH]
        yield weight("token_embd", "embeddings.tok_embeddings", (self.sizes[VOCABULARY], width))
        yield weight("token_embd_norm", "embeddings.norm", (width,))
        yield weight("output_norm", "final_norm", (width,))
        for layer in range(self.sizes[LAYERS]):
            yield from under(f"blk.{layer}.", f"layers.{layer}.", self._layer_rules(layer))
        if self.labels:
            yield weight("cls", "head.dense", (width, width))
            yield weight("cls.norm", "head.norm", (width,))
            yield weight("cls.output", "classifier", (len(self.labels), width), bias="always")

    def _layer_rules(self, layer: int) -> Rules:
        width, inner = self.sizes[WIDTH], self.sizes[INNER]
        if layer:  # The embeddings have a norm already.
            yield weight("attn_norm", "attn_norm", (width,))
        yield weight("attn_qkv", "attn.Wqkv", (3 * width, width))
        yield weight("attn_output", "attn.Wo", (width, width))
        yield weight("ffn_norm", "mlp_norm", (width,))
        yield weight("ffn_up", "mlp.Wi", (2 * inner, width))  # with the gate
        yield weight("ffn_down", "mlp.Wo", (width, inner))

    def left_out(self) -> dict[str, str]:
        return {} if self.labels else {r"(head|decoder)\..*": "of the masked-language-model head"}

    def keys(self, config: Settings, files: Files) -> dict[str, Any]:
        keys = super().keys(config, files) | self._rope_keys(config)
        keys |= {WINDOW_PATTERN: self._pattern(config), VOCABULARY: self.sizes[VOCABULARY]}
        keys["hidden_activation"] = config.get("hidden_activation", "gelu")
        keys["classifier.pooling_type"] = POOLING_TYPES[config.get("classifier_pooling", "cls")]
        keys["classifier.activation"] = config.get("classifier_activation", "gelu")
        return keys

    def _pattern(self, config: Settings) -> int | list[bool]:
        """Return the n for which every n-th layer has full attention, or else whether each has a window."""
        layers = range(self.sizes[LAYERS])
        if not (sliding := config.layer_kinds("layer_types", len(layers), IS_SLIDING)):
            return config.count(_PERIOD)
        period = [*sliding[1:], False].index(False) + 1
        return period if sliding == [layer % period > 0 for layer in layers] else sliding

    def _rope_keys(self, config: Settings) -> dict[str, Any]:
        full, local_base = split_rope(config, config.number("local_rope_theta"))
        rope = rope_settings(full)
        if rope.get("rope_type") != "default" or rope.number("partial_rotary_factor", 1) != 1:
            raise refusal("rope_parameters", config.get("rope_parameters"), "runs only plain RoPE here")
        base = rope.number("rope_theta", config.number("global_rope_theta"))
        return {BASE: base, LOCAL_BASE: local_base, "rope.scaling.type": "none"}
