"""LFM2-VL's vision encoder: SigLIP 2, then squares of patches joined into one token, and an MLP."""

import math
from collections.abc import Mapping
from typing import Any

from apr.architectures.base import refusal
from apr.architectures.keys import WIDTH
from apr.architectures.projector import (
    GELU,
    IMAGE_SIZE,
    PATCH_SIZE,
    POOL_SIZE,
    TEXT_WIDTH,
    image_processor,
    patch_convolution,
    resampling,
)
from apr.architectures.rule import Rules, tensor, under, weight
from apr.architectures.siglip import Siglip
from apr.errors import FormatError
from apr.formats.huggingface.config import Files, Settings


class Lfm2Vision(Siglip):
    projector_type = "lfm2"
    defaults = {**Siglip.defaults, "num_patches": 256}
    outer_fixed = {"projector_hidden_act": GELU, "projector_bias": (True,), "vision_feature_layer": (-1,)}
    measured = {TEXT_WIDTH: ("multi_modal_projector.linear_2.weight", 0)}

    positions: int

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        self.positions = config.count("num_patches")
        if (side := math.isqrt(self.positions)) ** 2 != self.positions:
            raise refusal("num_patches", self.positions, "needs a square number")
        self.sizes[IMAGE_SIZE] = side * self.sizes[PATCH_SIZE]
        self.sizes[POOL_SIZE] = self.outer.count("downsample_factor", 2)

    def outer_rules(self) -> Rules:
        width, patches = self.sizes[WIDTH], "vision_tower.embeddings.patch_embedding"
        yield patch_convolution(patches, width, self.sizes[PATCH_SIZE])
        yield tensor("v.patch_embd.bias", f"{patches}.bias", (width,))
        yield weight("v.position_embd", "vision_tower.embeddings.position_embedding", (self.positions, width))
        yield weight("v.post_ln", "vision_tower.post_layernorm", (width,), bias="always")
        yield from under("mm.", "multi_modal_projector.", self._projection())

    def _projection(self) -> Rules:
        joined = self.sizes[WIDTH] * self.sizes[POOL_SIZE] ** 2
        inner = self.outer.count("projector_hidden_size", 2560)
        if self.outer.flag("projector_use_layernorm", default=True):
            yield weight("input_norm", "layer_norm", (joined,), bias="always")
        yield weight("1", "linear_1", (inner, joined), bias="always")
        yield weight("2", "linear_2", (self.sizes[TEXT_WIDTH], inner), bias="always")

    def keys(self, config: Settings, files: Files) -> dict[str, Any]:
        processor = image_processor(files)
        fewest, most = processor.count("min_tiles", 2), processor.count("max_tiles", 10)
        if fewest > most:
            raise FormatError(f"its image processor's min_tiles of {fewest} exceeds its max_tiles of {most}")
        if not processor.flag("do_image_splitting", default=True):
            fewest = most = 1
        return super().keys(config, files) | {
            "vision.image_resize_algo": resampling(processor, usual="bilinear"),
            "vision.preproc_min_tiles": fewest,
            "vision.preproc_max_tiles": most,
            "vision.preproc_tile_size": processor.count("tile_size", 512),
            "vision.preproc_max_pixels_tolerance": processor.number("max_pixels_tolerance", 2.0),
        }
