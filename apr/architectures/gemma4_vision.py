"""Gemma 4's vision encoder: layers like the language model's, then average pooling and a projection."""

from collections.abc import Mapping

from apr.architectures.base import refusal
from apr.architectures.keys import EPSILON, HEADS, INNER, WIDTH, Setting
from apr.architectures.projector import GELU, IMAGE_SIZE, PATCH_SIZE, TEXT_WIDTH, Projector, patch_convolution
from apr.architectures.rule import Rules, tensor, weight
from apr.formats.huggingface.config import Settings
from apr.tensors.ops import Reshape
from apr.tensors.roles import Role

_PROJECTION = "embed_vision.embedding_projection"
_LIMITS = "input_min", "input_max", "output_min", "output_max"


class Gemma4Vision(Projector):
    projector_type = "gemma4v"
    settings = {**Projector.settings, EPSILON: Setting("rms_norm_eps", float)}
    defaults = {
        "num_hidden_layers": 16,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "patch_size": 16,
        "rms_norm_eps": 1e-6,
        "position_embedding_size": 10240,
        "rope_theta": 100.0,
    }
    fixed = {"hidden_activation": GELU, "pooling_kernel_size": (3,)}
    followed = ("rope_parameters", "rope_scaling", "use_clipped_linears", "standardize")
    harmless = ("max_position_embeddings", "attention_bias")  # The encoder reads neither.
    measured = {TEXT_WIDTH: (f"{_PROJECTION}.weight", 0)}
    modules = r"vision_tower\.|embed_vision\."
    layer_prefix = "vision_tower.encoder.layers"
    rope_base = 100.0
    may_have_sound = True

    positions: int  # along each axis
    clips: bool  # whether each matrix has limits for its inputs and outputs
    standardizes: bool

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        self.sizes[IMAGE_SIZE] = 224  # llama.cpp needs the key, although an image may have any size.
        self.positions = config.count("position_embedding_size")
        self.clips, self.standardizes = config.flag("use_clipped_linears"), config.flag("standardize")
        heads = self.sizes[HEADS]
        for name, needed in (("num_key_value_heads", heads), ("head_dim", self.sizes[WIDTH] // heads)):
            if config.count(name) != needed:
                raise refusal(name, config.get(name), f"uses {needed} in this vision encoder")

    def outer_rules(self) -> Rules:
        width, embedder = self.sizes[WIDTH], "vision_tower.patch_embedder"
        yield patch_convolution(f"{embedder}.input_proj", width, self.sizes[PATCH_SIZE])
        yield tensor(
            "v.position_embd.weight", f"{embedder}.position_embedding_table", (2, self.positions, width)
        )
        if self.standardizes:
            yield from (
                tensor(f"v.{name}", f"vision_tower.{name}", (width,)) for name in ("std_bias", "std_scale")
            )
        yield weight(
            "mm.input_projection", _PROJECTION, (self.sizes[TEXT_WIDTH], width), role=Role.ELEMENTWISE
        )

    def layer_rules(self, layer: int) -> Rules:
        width, inner = self.sizes[WIDTH], self.sizes[INNER]
        yield weight("ln1", "input_layernorm", (width,))
        for part in ("q", "k", "v", "out"):
            yield from self._linear(f"attn_{part}", f"self_attn.{part[0]}_proj", (width, width))
        for part in "qk":
            yield weight(f"attn_{part}_norm", f"self_attn.{part}_norm", (width // self.sizes[HEADS],))
        yield weight("attn_post_norm", "post_attention_layernorm", (width,))
        yield weight("ln2", "pre_feedforward_layernorm", (width,))
        for part, shape in (("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))):
            yield from self._linear(f"ffn_{part}", f"mlp.{part}_proj", shape)
        yield weight("ffn_post_norm", "post_feedforward_layernorm", (width,))

    def _linear(self, gguf: str, source: str, shape: tuple[int, int]) -> Rules:
        yield weight(gguf, f"{source}.linear", shape)
        if self.clips:
            yield from (
                tensor(f"{gguf}.{name}", f"{source}.{name}", (1,), Reshape((), (1,))) for name in _LIMITS
            )

    def left_out(self) -> dict[str, str]:
        return {r"(audio_tower|embed_audio)\..*": "for sound, which apr does not export"} | super().left_out()
