"""Muse Glimmer: gated attention, with norms around each block. Only the layers with a window use RoPE."""

from collections.abc import Collection, Mapping
from typing import Any

from apr.architectures.base import refusal
from apr.architectures.decoder import Decoder, SandwichNorms
from apr.architectures.keys import HEAD, HEADS, LAYERS, WIDTH, Setting, periodic
from apr.architectures.rule import Rule, Rules, weight
from apr.architectures.windows import Windowed
from apr.architectures.within_multimodal import WithinMultimodal
from apr.errors import FormatError
from apr.formats.huggingface.config import Settings
from apr.metadata.gguf_values import Keys
from apr.tensors.ops import Shape
from apr.tokenizers.traits import TokenizerTraits

_BASES, _QUERY_SCALE = "layer_rope_theta", "qk_scale_factor"
_TOWER = 4  # the width of an empty vision tower


class MuseGlimmer(WithinMultimodal, Windowed, SandwichNorms):
    name = "muse-glimmer"
    model_type = "muse_glimmer_text"
    outer_type = "muse_glimmer"
    classes = ("MuseGlimmerForConditionalGeneration",)
    settings = {
        **Decoder.settings,
        "logit_scale": Setting("output_multiplier", float),
        "final_logit_softcapping": Setting("final_logit_softcapping", float),
    }
    defaults = {
        **Decoder.defaults,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "sliding_window": 2048,
        "final_logit_softcapping": 20.0,
        "output_multiplier": 26**-0.5,
        _QUERY_SCALE: 3.87,
    }
    fixed = {"hidden_activation": ("silu", "swish"), "attention_bias": (False,), "post_norm_eps": (1e-8,)}
    followed = (_BASES,)
    tokenizer = TokenizerTraits(special_tokens={"eot": "<|eot|>"})
    empty_tower = {
        "vision_config": {
            **dict.fromkeys(("patch_size", "patch_temporal", "pos_emb_height", "pos_emb_width"), 1),
            "hidden_size": _TOWER,
            "num_attention_heads": 1,
            "num_hidden_layers": 0,
        },
        "out_hidden_size": 1,
        "projector_hidden_size": 1,
    }
    rope_kinds = ("default",)  # llama.cpp does not scale RoPE in the layers with a window.
    needs_output = permutes_heads = norms_add_one = True

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        if config.get("layer_types") is None:
            self.sliding = self._usual_layers()

    def _usual_layers(self) -> list[bool]:
        """Return False for every fourth layer, counted back from the last, and True for the others."""
        extra = -self.sizes[LAYERS] % 4
        return periodic(self.sizes[LAYERS] + extra, 4)[extra:]

    def check(self) -> None:
        super().check()
        self.check_both_kinds(self.sliding)

    def final_norm(self) -> Rule:
        return weight("output_norm", "norm", (self.sizes[WIDTH],))  # This norm alone adds no 1.

    def attention(self, layer: int) -> Rules:
        queries = self.sizes[HEADS] * self.sizes[HEAD]
        yield from super().attention(layer)
        yield weight("attn_gate", "self_attn.gate_proj", (queries, self.sizes[WIDTH]))

    def vector_lengths(self) -> dict[str, int]:
        """List weights for the norms of Q and K. Only llama.cpp has them; they hold the queries' scale."""
        layers = range(self.sizes[LAYERS])
        return {_head_norm(layer, part): self.sizes[HEAD] for layer in layers for part in "qk"}

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        bases = config.get(_BASES, self._usual_layers())  # transformers only asks which of them are 0.
        if not isinstance(bases, list) or list(map(bool, bases)) != self.sliding:
            raise refusal(_BASES, config.get(_BASES), "uses RoPE in just the layers with a window")
        for part, scale in (("q", config.number(_QUERY_SCALE)), ("k", 1.0)):
            self.vectors |= {_head_norm(at, part): [scale] * keys[HEAD] for at in range(keys[LAYERS])}
        return super().more_keys(keys, config)

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        if missing := [name for name in self.vector_lengths() if name not in self.vectors]:
            raise FormatError(f"it lacks the tensor {missing[0]!r}, which a {self.name} model needs")
        config = super().config(keys, tensors)
        return config | {
            _BASES: [config["rope_theta"] if slides else 0 for slides in self.sliding],
            _QUERY_SCALE: self.vectors[_head_norm(0, "q")][0],
        }

    def tower_shapes(self) -> dict[str, Shape]:
        norms = (
            f"vision_tower.ln_{place}.{part}" for place in ("pre", "post") for part in ("weight", "bias")
        )
        return {
            **dict.fromkeys(norms, (_TOWER,)),
            "vision_tower.patch_embedder.patch_embedding.weight": (_TOWER, 3),
            "vision_tower.patch_embedder.position_embedding_table.weight": (1, _TOWER),
            **dict.fromkeys(("vision_adapter.fc1.weight", "vision_adapter.fc2.weight"), (1, 1)),
            "vision_projection.weight": (self.sizes[WIDTH], 1),
        }


def _head_norm(layer: int, part: str) -> str:
    return f"blk.{layer}.attn_{part}_norm.weight"
