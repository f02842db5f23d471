"""Gemma 4. Sliding and full attention have heads of different sizes, and RoPE of different kinds.

Some models have experts beside the dense network, embeddings for each layer, or layers that reuse keys.
"""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from apr.architectures import experts
from apr.architectures.base import Architecture, refusal
from apr.architectures.decoder import Decoder, SandwichNorms
from apr.architectures.gemma2 import SOFTCAP
from apr.architectures.keys import (
    EXPERT_INNER,
    EXPERTS,
    EXPERTS_USED,
    HEAD,
    INNER,
    KV_HEADS,
    LAYERS,
    ROTATED,
    VOCABULARY,
    WIDTH,
    WINDOW,
    Setting,
    per_layer,
    periodic,
)
from apr.architectures.layer_patterns import WINDOW_PATTERN
from apr.architectures.proportional_rope import export_layered_rope, restore_layered_rope
from apr.architectures.rope import DIVISORS
from apr.architectures.rule import OneOf, Rules, tensor, weight
from apr.architectures.windows import IS_SLIDING
from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import Settings
from apr.metadata.gguf_values import Keys, lookup
from apr.tensors.roles import Role
from apr.tokenizers.traits import TokenizerTraits

_SLIDING_HEAD = "attention.key_length_swa"
_SHARED, _LAYER_INPUT = "attention.shared_kv_layers", "embedding_length_per_layer_input"
_EXPERT_SETTINGS = {
    EXPERTS: "num_experts",
    EXPERTS_USED: "top_k_experts",
    EXPERT_INNER: "moe_intermediate_size",
}


class Gemma4(SandwichNorms):
    """`sizes` lists WINDOW_PATTERN, KV_HEADS and INNER by layer, and its HEAD is that of full attention."""

    name = "gemma4"
    model_type = "gemma4_text"
    classes: ClassVar[tuple[str, ...]] = (
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4TextModel",
    )
    settings = {
        **{key: setting for key, setting in Decoder.settings.items() if key not in (HEAD, KV_HEADS, INNER)},
        **{key: Setting(name, optional=True) for key, name in _EXPERT_SETTINGS.items()},
        _SLIDING_HEAD: Setting("head_dim"),
        WINDOW: Setting("sliding_window"),
        _SHARED: Setting("num_kv_shared_layers", optional=True),
        _LAYER_INPUT: Setting("hidden_size_per_layer_input", optional=True),
        SOFTCAP: Setting(SOFTCAP, float, optional=True),  # Without the key, llama.cpp would cap at 30.
    }
    defaults = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }
    fixed = {
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
        "attention_bias": (False,),
        "use_bidirectional_attention": ("vision",),
    }
    followed: ClassVar[tuple[str, ...]] = (
        *("layer_types", "per_layer_config", "num_global_key_value_heads", "attention_k_eq_v"),
        *("intermediate_size", "use_double_wide_mlp", "enable_moe_block"),
    )
    harmless = ("vocab_size_per_layer_input",)  # The shape of those embeddings is checked.
    computed = (DIVISORS,)
    head_norms = True
    tokenizer = TokenizerTraits(kind="gemma4")

    keys_are_values: bool | None = None  # in full attention; a GGUF shows it only by lacking attn_v
    scales_layers = False  # If one layer of a checkpoint has its scale, all must.

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        sizes, layers = self.sizes, self.sizes[LAYERS]
        listed = config.layer_kinds("layer_types", layers, IS_SLIDING)
        sliding = listed or periodic(layers, 6)
        sizes[WINDOW_PATTERN] = [*sliding[:-1], False]  # transformers makes the last layer full in any case.
        self.keys_are_values = config.flag("attention_k_eq_v")
        self.scales_layers = any(name.endswith(".layer_scalar") for name in shapes)
        own = [Settings(values, config.values) for values in self._overrides(config)]
        sizes[KV_HEADS] = [settings.count("num_key_value_heads") for settings in own]
        sizes[HEAD] = own[-1].count("head_dim")
        for layer, settings in enumerate(own):
            if (head := settings.count("head_dim")) != self._head(layer):
                raise refusal("per_layer_config", head, "has one head size for each kind")
        inner, doubles = config.count("intermediate_size"), config.flag("use_double_wide_mlp")
        sizes[INNER] = [inner * (2 if doubles and self._reuses_keys(layer) else 1) for layer in range(layers)]
        if not config.flag("enable_moe_block"):
            sizes |= dict.fromkeys(_EXPERT_SETTINGS, 0)

    def _overrides(self, config: Settings) -> list[dict[str, Any]]:
        """Return each layer's own settings, from `per_layer_config` or from the older `global_*` settings."""
        if config.get("per_layer_config") is None:
            full = {"head_dim": config.get("global_head_dim")}
            if self.keys_are_values:
                full["num_key_value_heads"] = config.get("num_global_key_value_heads")
            return [{} if sliding else full for sliding in self.sizes[WINDOW_PATTERN]]
        # The keys are the layers' numbers, which may be padded with zeros.
        listed = Settings({key.lstrip("0"): own for key, own in config.section("per_layer_config").items()})
        overrides = [listed.section(str(layer).lstrip("0")) for layer in range(self.sizes[LAYERS])]
        if others := set().union(*overrides) - {"head_dim", "num_key_value_heads"}:
            raise refusal("per_layer_config", sorted(others), "lets only the heads differ by layer")
        return overrides

    def _head(self, layer: int) -> int:
        return int(self.sizes[_SLIDING_HEAD if self.sizes[WINDOW_PATTERN][layer] else HEAD])

    def _reuses_keys(self, layer: int) -> bool:
        return bool(layer >= self.sizes[LAYERS] - self.sizes[_SHARED])

    def check(self) -> None:
        sizes, sliding = self.sizes, self.sizes[WINDOW_PATTERN]
        Architecture.check(self)  # Decoder's check expects all layers to have the same heads.
        for layer, kv_heads in enumerate(sizes[KV_HEADS]):
            self.check_heads(kv_heads, self._head(layer))
        own = sizes[LAYERS] - sizes[_SHARED]
        if own < 2 or (sizes[_SHARED] and sliding[own - 2 : own] != [True, False]):
            raise UnsupportedError(
                f"'num_kv_shared_layers' is {sizes[_SHARED]} of {sizes[LAYERS]}, but llama.cpp needs two "
                "layers before those, the first sliding and the second full"
            )

    def outer_rules(self) -> Rules:
        yield from super().outer_rules()
        if size := self.sizes[_LAYER_INPUT]:
            total = size * self.sizes[LAYERS]
            yield weight("per_layer_token_embd", "embed_tokens_per_layer", (self.sizes[VOCABULARY], total))
            shape = total, self.sizes[WIDTH]
            yield weight("per_layer_model_proj", "per_layer_model_projection", shape, role=Role.ELEMENTWISE)
            yield self.norm("per_layer_proj_norm", "per_layer_projection_norm", size)

    def layer_rules(self, layer: int) -> Rules:
        yield from super().layer_rules(layer)
        yield tensor("layer_output_scale.weight", "layer_scalar", (1,), optional=not self.scales_layers)
        if self.sizes[EXPERTS]:
            yield from self._experts()
        if size := self.sizes[_LAYER_INPUT]:
            yield weight("inp_gate", "per_layer_input_gate", (size, self.sizes[WIDTH]))
            yield weight("proj", "per_layer_projection", (self.sizes[WIDTH], size))
            yield self.norm("post_norm", "post_per_layer_input_norm")

    def attention(self, layer: int) -> Rules:
        for rule in self.projections(self._head(layer), self.sizes[KV_HEADS][layer]):
            if self._reuses_keys(layer) and rule.gguf.startswith(("attn_k", "attn_v")):
                yield rule._replace(optional=True)  # The published checkpoints hold them, unused.
            elif rule.gguf != "attn_v.weight" or self.sizes[WINDOW_PATTERN][layer]:
                yield rule
            elif not self.keys_are_values:
                yield rule._replace(optional=self.keys_are_values is None)

    def feed_forward(self, layer: int) -> Rules:
        return self.mlp(self.sizes[INNER][layer])

    def _experts(self) -> Rules:
        count, width = self.sizes[EXPERTS], self.sizes[WIDTH]
        stacked = "experts.gate_up_proj", "experts.down_proj", count, self.sizes[EXPERT_INNER], width
        yield weight("ffn_gate_inp", "router.proj", (count, width))
        yield tensor("ffn_gate_inp.scale", "router.scale", (width,))
        yield tensor("ffn_down_exps.scale", "router.per_expert_scale", (count,))
        apart = experts.apart("experts", ("gate_proj", "up_proj", "down_proj"), *stacked[2:])
        yield OneOf(experts.kept_fused(*stacked), experts.fused(*stacked), apart)
        yield self.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2")
        yield self.norm("post_ffw_norm_1", "post_feedforward_layernorm_1")
        yield self.norm("post_ffw_norm_2", "post_feedforward_layernorm_2")

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        self.check_both_kinds(self.sizes[WINDOW_PATTERN])
        size = self.sizes[_SLIDING_HEAD]
        keys |= {"attention.value_length_swa": size, ROTATED: self.sizes[HEAD], f"{ROTATED}_swa": size}
        return keys | {key: keys[key][0] for key in (KV_HEADS, INNER) if len(set(keys[key])) == 1}

    def rope_keys(self, config: Settings) -> Keys:
        keys, self.vectors[DIVISORS] = export_layered_rope(config, self.sizes[HEAD], usual_share=0.25)
        return keys

    def read_keys(self, keys: Keys, shown: Mapping[str, int]) -> None:
        super().read_keys(keys, shown)
        sizes = self.sizes
        sizes |= {HEAD: lookup(keys, HEAD, int), SOFTCAP: sizes[SOFTCAP] if SOFTCAP in keys else 30.0}
        for key, kind in ((WINDOW_PATTERN, bool), (KV_HEADS, int), (INNER, int)):
            sizes[key] = per_layer(keys, key, kind, sizes[LAYERS])
        if min(sizes[HEAD], *sizes[KV_HEADS], *sizes[INNER]) < 1:
            raise FormatError(f"the keys {HEAD!r}, {KV_HEADS!r} and {INNER!r} must be positive")

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        sizes, inner, kv_heads = self.sizes, self.sizes[INNER], self.sizes[KV_HEADS]
        layers, sliding = range(sizes[LAYERS]), sizes[WINDOW_PATTERN]
        full = [layer for layer in layers if not sliding[layer]]
        has_values = {
            f"blk.{layer}.attn_v.weight" in tensors for layer in full if not self._reuses_keys(layer)
        }
        doubled = [inner[0] * (2 if self._reuses_keys(layer) else 1) for layer in layers]
        kinds = set(zip(sliding, kv_heads, strict=True))
        inner_fits = inner in (doubled, inner[:1] * len(inner))
        if sliding[-1] or len(has_values) > 1 or not inner_fits or len(kinds) > 2:
            raise UnsupportedError("its layers differ in a way that no Gemma 4 config can say")
        own = {"head_dim": sizes[HEAD], "num_key_value_heads": kv_heads[-1]}
        return super().config(keys, tensors) | {
            **{name: sizes[key] or None for key, name in (*_EXPERT_SETTINGS.items(), (SOFTCAP, SOFTCAP))},
            "enable_moe_block": bool(sizes[EXPERTS]),
            "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
            "intermediate_size": inner[0],
            "use_double_wide_mlp": inner[-1] != inner[0],
            "attention_k_eq_v": has_values == {False},
            "vocab_size_per_layer_input": sizes[VOCABULARY],
            "num_key_value_heads": dict(kinds).get(True, kv_heads[-1]),
            # Older versions of transformers read the first two, and newer ones the third.
            "global_head_dim": sizes[HEAD],
            "num_global_key_value_heads": kv_heads[-1],
            "per_layer_config": dict.fromkeys(map(str, full), own),
        }

    def rope_config(self, keys: Keys) -> dict[str, Any]:
        for key, size in ((ROTATED, self.sizes[HEAD]), (f"{ROTATED}_swa", self.sizes[_SLIDING_HEAD])):
            if lookup(keys, key, int, size) != size:
                raise UnsupportedError(
                    "it rotates only a part of each head, which transformers cannot do here"
                )
        return {"rope_parameters": restore_layered_rope(keys, self.vectors.get(DIVISORS, []))}


class Gemma4Unified(Gemma4):
    """Gemma 4's language model, in the checkpoints that have no separate encoders."""

    classes = ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedTextModel")
    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
