"""The vision encoder of Qwen3.5 and Qwen4-Exp, which is Qwen3-VL's without DeepStack."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from apr.architectures.base import refusal
from apr.architectures.keys import EPSILON, HEADS, INNER, LAYERS, WIDTH, Setting
from apr.architectures.projector import (
    CHANNELS,
    GELU,
    IMAGE_SIZE,
    PATCH_SIZE,
    TEXT_WIDTH,
    Projector,
    frame_convolutions,
)
from apr.architectures.rule import Rules, tensor, weight
from apr.formats.huggingface.config import Files, Settings

MERGE = 2  # A token stands for a square of patches with this side.
_ROPE_BASE = 10000


class Qwen35Vision(Projector):
    projector_type = "qwen3vl_merger"
    settings = {**Projector.settings, LAYERS: Setting("depth"), HEADS: Setting("num_heads")}
    defaults: ClassVar[Mapping[str, Any]] = {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "rope_theta": _ROPE_BASE,
    }
    fixed = {
        "hidden_act": GELU,
        "in_channels": (CHANNELS,),
        "spatial_merge_size": (MERGE,),
        "temporal_patch_size": (2,),
    }
    aliases = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}
    followed: ClassVar[tuple[str, ...]] = ("rope_parameters", "rope_scaling")
    harmless = ("out_hidden_size",)  # The projection's shape is checked against the language model.
    measured = {TEXT_WIDTH: ("visual.merger.linear_fc2.weight", 0)}
    modules = r"visual\."
    layer_prefix = "visual.blocks"
    rope_base = _ROPE_BASE

    positions: int

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        self.positions = config.count("num_position_embeddings")
        self.sizes[IMAGE_SIZE] = math.isqrt(self.positions) * self.sizes[PATCH_SIZE]
        if math.isqrt(self.positions) ** 2 != self.positions:
            raise refusal("num_position_embeddings", self.positions, "needs a square number")

    def outer_rules(self) -> Rules:
        width, patch, merged = self.sizes[WIDTH], self.sizes[PATCH_SIZE], self.sizes[WIDTH] * MERGE**2
        yield from frame_convolutions("visual.patch_embed.proj.weight", width, patch)
        yield tensor("v.patch_embd.bias", "visual.patch_embed.proj.bias", (width,))
        yield weight("v.position_embd", "visual.pos_embed", (self.positions, width))
        yield weight("v.post_ln", "visual.merger.norm", (width,), bias="always")
        yield weight("mm.0", "visual.merger.linear_fc1", (merged, merged), bias="always")
        yield weight("mm.2", "visual.merger.linear_fc2", (self.sizes[TEXT_WIDTH], merged), bias="always")

    def layer_rules(self, layer: int) -> Rules:
        width, inner = self.sizes[WIDTH], self.sizes[INNER]
        yield weight("ln1", "norm1", (width,), bias="always")
        yield weight("attn_qkv", "attn.qkv", (3 * width, width), bias="always")
        yield weight("attn_out", "attn.proj", (width, width), bias="always")
        yield weight("ln2", "norm2", (width,), bias="always")
        yield weight("ffn_up", "mlp.linear_fc1", (inner, width), bias="always")
        yield weight("ffn_down", "mlp.linear_fc2", (width, inner), bias="always")

    def keys(self, config: Settings, files: Files) -> dict[str, Any]:
        return super().keys(config, files) | {
            f"vision.{EPSILON}": 1e-6,  # transformers has no setting for it
            "vision.spatial_merge_size": MERGE,
            "vision.is_deepstack_layers": [False] * self.sizes[LAYERS],
        }
