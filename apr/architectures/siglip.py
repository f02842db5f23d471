"""SigLIP, the vision encoder of Gemma 3 and of LFM2-VL."""

from collections.abc import Mapping
from typing import Any, ClassVar

from apr.architectures.base import refusal
from apr.architectures.keys import EPSILON, INNER, WIDTH, Setting
from apr.architectures.projector import CHANNELS, GELU, Projector
from apr.architectures.rule import Rules, weight


class Siglip(Projector):
    settings: ClassVar[Mapping[str, Setting]] = {
        **Projector.settings,
        EPSILON: Setting("layer_norm_eps", float),
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_hidden_layers": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "patch_size": 16,
        "layer_norm_eps": 1e-6,
    }
    fixed = {"hidden_act": GELU, "num_channels": (CHANNELS,)}
    harmless = ("vision_use_head", "initializer_factor")  # No projector uses SigLIP's pooling head.
    modules = r"vision_tower\.|multi_modal_projector\."
    layer_prefix = "vision_tower.encoder.layers"

    def short_name(self, name: str) -> str:
        return super().short_name(name).replace("vision_tower.vision_model.", "vision_tower.", 1)

    def check(self) -> None:
        super().check()
        # llama.cpp would take square layers for the swapped ones of an old file.
        if self.sizes[INNER] == self.sizes[WIDTH]:
            raise refusal("intermediate_size", self.sizes[INNER], "would swap two layers that are square")

    def layer_rules(self, layer: int) -> Rules:
        width, inner = self.sizes[WIDTH], self.sizes[INNER]
        yield weight("ln1", "layer_norm1", (width,), bias="always")
        for part in ("q", "k", "v", "out"):
            yield weight(f"attn_{part}", f"self_attn.{part}_proj", (width, width), bias="always")
        yield weight("ln2", "layer_norm2", (width,), bias="always")
        yield weight("ffn_up", "mlp.fc1", (inner, width), bias="always")
        yield weight("ffn_down", "mlp.fc2", (width, inner), bias="always")

    def left_out(self) -> dict[str, str]:
        return super().left_out() | {r"vision_tower\.head\..*": "of SigLIP's head, which is not used"}
