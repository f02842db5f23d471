"""Gemma 3's vision encoder: SigLIP, then average pooling, a norm and a projection."""

import math
from collections.abc import Mapping

from apr.architectures.base import refusal
from apr.architectures.keys import WIDTH, Setting
from apr.architectures.projector import CHANNELS, IMAGE_SIZE, PATCH_SIZE, POOL_SIZE, TEXT_WIDTH
from apr.architectures.rule import Rules, tensor, weight
from apr.architectures.siglip import Siglip
from apr.formats.huggingface.config import Settings
from apr.tensors.ops import AddOne
from apr.tensors.roles import Role

_PROJECTION = "multi_modal_projector.mm_input_projection_weight"


class Gemma3Vision(Siglip):
    projector_type = "gemma3"
    settings = {**Siglip.settings, IMAGE_SIZE: Setting("image_size")}
    defaults = {**Siglip.defaults, "image_size": 224}
    measured = {TEXT_WIDTH: (_PROJECTION, 1)}

    patches: int  # along each side

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        self.patches = self.sizes[IMAGE_SIZE] // self.sizes[PATCH_SIZE]
        tokens = self.outer.count("mm_tokens_per_image", 256)
        side = math.isqrt(tokens)
        if side**2 != tokens or self.patches % side or not self.patches:
            raise refusal("mm_tokens_per_image", tokens, f"must pool {self.patches}x{self.patches} evenly")
        self.sizes[POOL_SIZE] = self.patches // side

    def outer_rules(self) -> Rules:
        width, patch, embeddings = self.sizes[WIDTH], self.sizes[PATCH_SIZE], "vision_tower.embeddings"
        yield weight("v.patch_embd", f"{embeddings}.patch_embedding", (width, CHANNELS, patch, patch))
        yield tensor("v.patch_embd.bias", f"{embeddings}.patch_embedding.bias", (width,))
        yield weight("v.position_embd", f"{embeddings}.position_embedding", (self.patches**2, width))
        yield weight("v.post_ln", "vision_tower.post_layernorm", (width,), bias="always")
        yield weight("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm", (width,), AddOne())
        shape = width, self.sizes[TEXT_WIDTH]  # llama.cpp transposes it at run time, so it must hold floats.
        yield tensor("mm.input_projection.weight", _PROJECTION, shape, role=Role.ELEMENTWISE)
