"""The usual decoder: RMS norms, grouped-query attention with RoPE, and a gated feed-forward network.

A family overrides the parts in which it differs.
"""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

from apr.architectures.base import Architecture, refusal
from apr.architectures.keys import (
    CONTEXT,
    HEAD,
    HEADS,
    INNER,
    KV_HEADS,
    LAYERS,
    RMS_EPSILON,
    ROTATED,
    VALUE_HEAD,
    VOCABULARY,
    WIDTH,
    Setting,
)
from apr.architectures.pooling import POOLING, read_pooling
from apr.architectures.rope import DIVISORS, OUTER_SETTINGS, Rope, Support, export_rope, restore_rope
from apr.architectures.rule import Bias, OneOf, Rule, Rules, chosen, under, weight
from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import Files, Settings
from apr.metadata.gguf_values import Keys
from apr.tensors.ops import AddOne, PermuteHeads
from apr.tensors.source import Tensor

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
HF_OUTPUT = "lm_head.weight"

COMPUTED_BY_LLAMA_CPP = "that llama.cpp computes itself"
_OTHER_MODALITIES = r"(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|(mm|multi_modal)_projector)\..*"


class ResidualStream(NamedTuple):
    """Each of the `writers` adds its output to the residual stream: stream += scale * output."""

    writers: Mapping[str, str]
    scale: float = 1.0


class Decoder(Architecture):
    settings: ClassVar[Mapping[str, Setting]] = {
        LAYERS: Setting("num_hidden_layers"),
        CONTEXT: Setting("max_position_embeddings"),
        WIDTH: Setting("hidden_size"),
        INNER: Setting("intermediate_size"),
        HEADS: Setting("num_attention_heads"),
        KV_HEADS: Setting("num_key_value_heads"),
        HEAD: Setting("head_dim"),
        RMS_EPSILON: Setting("rms_norm_eps", float),
        VOCABULARY: Setting("vocab_size"),
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "rope_theta": 1e4,
    }
    followed: ClassVar[tuple[str, ...]] = (*OUTER_SETTINGS, "is_causal")
    # Unless a family follows these, its forward pass ignores them, and only transformers' cache reads them.
    harmless: ClassVar[tuple[str, ...]] = ("sliding_window", "layer_types", "number_of_conv_states")
    fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {"hidden_act": ("silu", "swish")}
    measured = {
        VOCABULARY: ("embed_tokens.weight", 0),
        WIDTH: ("embed_tokens.weight", 1),
        INNER: ("layers.0.mlp.gate_proj.weight", 0),
    }

    embedding: ClassVar[str] = "embed_tokens"
    rope_kinds: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    yarn_settings: ClassVar[tuple[str, ...]] = ()  # the settings of YaRN's ramp that llama.cpp has keys for
    may_rank: ClassVar[bool] = False  # whether llama.cpp can run it as a reranker
    restorable: ClassVar[bool] = True  # whether its GGUF files can be restored as a Hugging Face model
    needs_output: ClassVar[bool] = False  # whether tied embeddings must be written a second time
    loads_output: ClassVar[bool] = True  # whether llama.cpp can run it with an output layer of its own
    permutes_heads: ClassVar[bool] = False  # whether GGUF interleaves the halves of each head of Q and K
    norms_add_one: ClassVar[bool] = False  # whether transformers' norms multiply by 1 + weight
    head_norms: ClassVar[bool] = False  # whether each head of Q and K has a norm
    heads_fill_width: ClassVar[bool] = False  # whether llama.cpp takes width / heads as the head size
    ffn_norm: ClassVar[str] = "ffn_norm"  # GGUF's name for the norm before the feed-forward network
    qkv_bias: Bias = "never"
    output_bias: Bias = "never"
    mlp_bias: Bias = "never"
    # The modules of a layer whose product is added to the residual stream, alone and with no norm after it,
    # each with the norm that reads the stream before it. Calibration corrects the stream's drift in them.
    # If there are none, it looks for writers itself.
    residual_writers: ClassVar[Mapping[str, str]] = {
        "self_attn.o_proj": "input_layernorm",
        "mlp.down_proj": "post_attention_layernorm",
    }

    def residual_stream(self, config: Settings) -> ResidualStream:
        return ResidualStream(self.residual_writers)

    def rules(self) -> Rules:
        yield from self.outer_rules()
        for layer in range(self.sizes[LAYERS]):
            yield from under(f"blk.{layer}.", self.layer_prefix(layer), self.layer_rules(layer))

    def outer_rules(self) -> Rules:
        """Yield the rules outside the layers. Without an output layer, llama.cpp uses the embeddings."""
        shape = self.sizes[VOCABULARY], self.sizes[WIDTH]
        yield weight("token_embd", self.embedding, shape)
        if self.needs_output:
            yield OneOf(*([weight("output", source, shape)] for source in ("lm_head", self.embedding)))
        else:
            yield weight("output", "lm_head", shape, optional=True)
        yield self.final_norm()

    def layer_prefix(self, layer: int) -> str:
        return f"layers.{layer}."

    def layer_rules(self, layer: int) -> Rules:
        """Yield one layer's rules, without the layer's prefixes."""
        yield self.norm("attn_norm", "input_layernorm")
        yield from self.attention(layer)
        yield self.norm(self.ffn_norm, "post_attention_layernorm")
        yield from self.feed_forward(layer)

    def final_norm(self) -> Rule:
        return self.norm("output_norm", "norm")

    def norm(self, gguf: str, source: str, length: int | None = None) -> Rule:
        ops = [AddOne()] if self.norms_add_one else []
        return weight(gguf, source, (length or self.sizes[WIDTH],), *ops)

    def attention(self, layer: int) -> Rules:
        return self.projections(self.sizes[HEAD], self.sizes[KV_HEADS])

    def projections(self, head: int, kv_heads: int, *, query_rows: int | None = None) -> list[Rule]:
        """Return the rules for attention's Q, K, V, output and norms, with heads of the size `head`."""
        width, queries, values = self.sizes[WIDTH], self.sizes[HEADS] * head, kv_heads * head
        order = [PermuteHeads(head)] if self.permutes_heads else []
        rules = [
            weight("attn_q", "self_attn.q_proj", (query_rows or queries, width), *order, bias=self.qkv_bias),
            weight("attn_k", "self_attn.k_proj", (values, width), *order, bias=self.qkv_bias),
            weight("attn_v", "self_attn.v_proj", (values, width), bias=self.qkv_bias),
            weight("attn_output", "self_attn.o_proj", (width, queries), bias=self.output_bias),
        ]
        if self.head_norms:
            rules += (self.norm(f"attn_{part}_norm", f"self_attn.{part}_norm", head) for part in "qk")
        return rules

    def feed_forward(self, layer: int) -> Rules:
        return self.mlp(self.sizes[INNER])

    def mlp(self, inner: int, source: str = "mlp", suffix: str = "") -> list[Rule]:
        """Return the rules for a gated MLP. With the suffix "_shexp", it is a mixture's shared expert."""
        width = self.sizes[WIDTH]
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return [
            weight(f"ffn_{part}{suffix}", f"{source}.{part}_proj", shape, bias=self.mlp_bias)
            for part, shape in shapes.items()
        ]

    def left_out(self) -> dict[str, str]:
        return {
            r"(.*\.)?rotary_emb\.inv_freq": COMPUTED_BY_LLAMA_CPP,
            _OTHER_MODALITIES: "for images or sound (a vision projector needs --mmproj)",
        }

    def implied(self, key: str) -> Any:
        if key == KV_HEADS:
            return self.sizes[HEADS]
        return self.sizes[WIDTH] // self.sizes[HEADS] if key == HEAD else None

    def rotated(self) -> int:
        """Return how many of a head's dimensions RoPE rotates."""
        return int(self.sizes[ROTATED if ROTATED in self.sizes else HEAD])

    def check(self) -> None:
        super().check()
        self.check_heads(self.sizes[KV_HEADS], self.rotated())
        if self.heads_fill_width:
            self.check_heads_fill_width()

    def check_heads(self, kv_heads: int, rotated: int) -> None:
        if self.sizes[HEADS] % kv_heads or rotated % 2 or not rotated:
            raise FormatError(
                f"expected heads that share keys equally and rotate an even number of dimensions, found "
                f"{self.sizes[HEADS]} heads, {kv_heads} for keys, and {rotated} dimensions"
            )

    def check_heads_fill_width(self) -> None:
        heads, width = self.sizes[HEADS], self.sizes[WIDTH]
        head = self.sizes.get(HEAD, width // heads)
        if heads * head != width:
            raise UnsupportedError(
                f"llama.cpp needs the heads of a {self.name} model to add up to its width of {width}, "
                f"found {heads} heads of {head}"
            )

    def check_both_kinds(self, layers: list[bool]) -> None:
        """Raise unless both kinds of layer occur. For some families, llama.cpp keeps a cache for each."""
        if len(set(layers)) < 2:
            raise UnsupportedError(
                f"its 'layer_types' are all alike, but llama.cpp runs a {self.name} model only if it has "
                "layers of both kinds"
            )

    def keys(self, config: Settings, files: Files) -> dict[str, Any]:
        if not config.flag("is_causal", True):
            raise refusal("is_causal", False, "would run it as a causal model")
        keys = super().keys(config, files)
        if (window := self.ignored_window(config)) and window < keys[CONTEXT]:
            self.notes.append(
                f"its context is {window:,} tokens and not {keys[CONTEXT]:,}, since llama.cpp runs this "
                "family without its sliding window"
            )
            keys[CONTEXT] = window
        if HEAD in keys:
            keys.setdefault(VALUE_HEAD, keys[HEAD])
        if pooling := self.pooling(files):
            keys[POOLING] = pooling
        return self.more_keys(keys, config) | (self.rope_keys(config) if self.rope_kinds else {})

    def pooling(self, files: Files) -> int | None:
        """Return the pooling type, if it was trained to embed texts."""
        return read_pooling(files, may_rank=self.may_rank)

    def ignored_window(self, config: Settings) -> int | None:
        """Return the window that transformers applies and llama.cpp ignores. On shorter texts they agree."""
        return None

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        """Return `keys`, which come from the sizes, with the family's additions and changes."""
        return keys

    def rope_keys(self, config: Settings) -> Keys:
        rope = export_rope(config, self.rope_support(), self.sizes[HEAD], self.rotated(), self.sizes[CONTEXT])
        if rope.divisors:
            self.vectors[DIVISORS] = rope.divisors
        return rope.keys

    def rope_support(self) -> Support:
        return Support(self.rope_kinds, self.yarn_settings, has_divisors=DIVISORS in self.computed)

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        config = super().config(keys, tensors) | {"tie_word_embeddings": OUTPUT not in tensors}
        rules = chosen(self.rules(), lambda rule: rule.gguf in tensors)
        biases = [rule.gguf for rule in rules if rule.optional and rule.gguf.endswith(".bias")]
        for setting, group in (("attention_bias", "attn_"), ("mlp_bias", "ffn_")):
            present = {name in tensors for name in biases if group in name}
            if len(present) > 1:
                raise UnsupportedError(
                    f"only some of its {group}* layers have a bias, which no config can say"
                )
            if present:
                config[setting] = present.pop()
        return config | (self.rope_config(keys) if self.rope_kinds else {})

    def whole_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return what config.json holds, given the language model's settings."""
        return config

    def vector_lengths(self) -> dict[str, int]:
        """Return the length of each tensor that `vectors` may hold, by its name in GGUF."""
        return {name: self.rotated() // 2 for name in self.computed}

    def added_tensors(self, keys: Keys) -> dict[str, Tensor]:
        """Return a checkpoint's tensors that a GGUF file lacks or holds as keys, by short name."""
        return {}

    def rope_config(self, keys: Keys) -> dict[str, Any]:
        rope = Rope(keys, self.vectors.get(DIVISORS, []))
        return restore_rope(rope, self.rope_support(), self.rotated(), self.sizes[CONTEXT])


class SandwichNorms(Decoder):
    """A decoder with a norm before and after each block, as in Gemma 2."""

    residual_writers: ClassVar[Mapping[str, str]] = {}

    def layer_rules(self, layer: int) -> Rules:
        yield self.norm("attn_norm", "input_layernorm")
        yield from self.attention(layer)
        yield self.norm("post_attention_norm", "post_attention_layernorm")
        yield self.norm("ffn_norm", "pre_feedforward_layernorm")
        yield from self.feed_forward(layer)
        yield self.norm("post_ffw_norm", "post_feedforward_layernorm")


def window_of(config: Settings) -> int | None:
    return config.count("sliding_window") if config.get("sliding_window") else None
