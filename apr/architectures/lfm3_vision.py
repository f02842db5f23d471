"""LFM3-VL's vision encoder. Most layers have a gated convolution in two directions in place of attention."""

from collections.abc import Mapping
from typing import Any

from apr.architectures.keys import EPSILON, HEADS, INNER, KV_HEADS, LAYERS, WIDTH, Setting
from apr.architectures.lfm import ATTENDS
from apr.architectures.projector import (
    CHANNELS,
    GELU,
    IMAGE_SIZE,
    PATCH_SIZE,
    TEXT_WIDTH,
    Projector,
    frame_convolutions,
    image_processor,
    resampling,
)
from apr.architectures.rule import Rules, under, weight
from apr.errors import FormatError
from apr.formats.huggingface.config import Files, Settings
from apr.tensors.ops import Reshape
from apr.tensors.roles import Role

_MERGE, _FRAMES, _KERNEL = 2, 2, 3


class Lfm3Vision(Projector):
    projector_type = "lfm3vl"
    settings = {
        LAYERS: Setting("num_hidden_layers"),
        WIDTH: Setting("hidden_size"),
        INNER: Setting("intermediate_size"),
        HEADS: Setting("num_attention_heads"),
        KV_HEADS: Setting("num_key_value_heads"),
        PATCH_SIZE: Setting("patch_size"),
        EPSILON: Setting("norm_eps", float),
    }
    defaults = {
        "num_hidden_layers": 14,
        "hidden_size": 1024,
        "intermediate_size": 2560,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "patch_size": 16,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    fixed = {
        "in_channels": (CHANNELS,),
        "spatial_merge_size": (_MERGE,),
        "temporal_patch_size": (_FRAMES,),
        "conv_kernel_size": (_KERNEL,),
    }
    outer_fixed = {"projector_hidden_act": GELU, "projector_bias": (True,)}
    followed = ("layer_types", "rope_parameters", "rope_scaling")
    refused = ("head_dim",)  # transformers would take it for RoPE alone.
    measured = {TEXT_WIDTH: ("multi_modal_projector.linear_2.weight", 0)}
    renamed = {  # from transformers' names in memory
        "patch_embed.weight": "patchifier.weight",
        **{f"{part}_norm.weight": f"{part}_layernorm.weight" for part in (".q", ".k")},
    }
    modules = r"vision_tower\.|multi_modal_projector\."
    layer_prefix = "vision_tower.layers"
    rope_base = 1e6
    activation = "silu"
    may_have_sound = True

    attends: list[bool]  # by layer

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        layers = self.sizes[LAYERS]
        usual = [layer > 0 and layer % 2 == 0 for layer in range(layers)]
        self.attends = config.layer_kinds("layer_types", layers, ATTENDS) or usual
        # llama.cpp needs a size, although an image may have any.
        self.sizes |= {IMAGE_SIZE: 512, "spatial_merge_size": _MERGE}

    def check(self) -> None:
        super().check()
        if self.sizes[HEADS] % self.sizes[KV_HEADS]:
            raise FormatError(f"{self.sizes[HEADS]} heads cannot share {self.sizes[KV_HEADS]} keys equally")

    def outer_rules(self) -> Rules:
        width, patch = self.sizes[WIDTH], self.sizes[PATCH_SIZE]
        by_frame = Reshape((width, CHANNELS * _FRAMES * patch**2), (width, CHANNELS, _FRAMES, patch, patch))
        yield from frame_convolutions("vision_tower.patchifier.weight", width, patch, by_frame)
        yield weight("v.embedding_norm", "vision_tower.embedding_norm", (width,))
        inner = self.outer.count("projector_hidden_size", 4096)
        projection = [
            weight("input_norm", "layer_norm", (width,), bias="always"),
            weight("0", "linear_1", (inner, width * _MERGE**2), bias="always"),
            weight("2", "linear_2", (self.sizes[TEXT_WIDTH], inner), bias="always"),
        ]
        yield from under("mm.", "multi_modal_projector.", projection)

    def layer_rules(self, layer: int) -> Rules:
        width, inner = self.sizes[WIDTH], self.sizes[INNER]
        yield weight("ln1", "operator_norm", (width,))
        if self.attends[layer]:
            yield from self._attention()
        else:
            yield weight("conv2d_in_proj", "conv.in_proj", (3 * width, width))
            kernels = width, 1, _KERNEL, _KERNEL
            yield weight("conv2d_spatial", "conv.spatial_conv", kernels, role=Role.ELEMENTWISE)
            yield weight("conv2d_out_proj", "conv.out_proj", (width, width))
        yield weight("ln2", "ffn_norm", (width,))
        yield weight("ffn_gate", "feed_forward.w1", (inner, width))
        yield weight("ffn_up", "feed_forward.w3", (inner, width))
        yield weight("ffn_down", "feed_forward.w2", (width, inner))

    def _attention(self) -> Rules:
        width = self.sizes[WIDTH]
        head = width // self.sizes[HEADS]
        values = self.sizes[KV_HEADS] * head
        for part, rows in (("q", width), ("k", values), ("v", values), ("out", width)):
            yield weight(f"attn_{part}", f"self_attn.{part}_proj", (rows, width))
        for part in "qk":
            yield weight(f"attn_{part}_norm", f"self_attn.{part}_layernorm", (head,))

    def keys(self, config: Settings, files: Files) -> dict[str, Any]:
        processor = image_processor(files)
        size = processor.section("size")
        limits = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        fewest, most = (processor.get(name, other) for name, other in limits.items())
        if not (type(fewest) is type(most) is int and 0 < fewest <= most < 1 << 31):
            raise FormatError(
                "its image processor's 'size' must give the fewest and the most pixels, as 'shortest_edge' "
                f"and 'longest_edge', found {fewest!r:.40} and {most!r:.40}"
            )
        return super().keys(config, files) | {
            "vision.image_min_pixels": fewest,
            "vision.image_max_pixels": most,
            "vision.image_resize_algo": resampling(processor, usual="bicubic"),
        }
