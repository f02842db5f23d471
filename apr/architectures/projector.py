"""The vision part of a multimodal model: an image encoder, and its projection into the language model."""

import math
import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from apr.architectures.base import Architecture, refusal
from apr.architectures.keys import HEADS, INNER, LAYERS, WIDTH, Setting
from apr.architectures.rope import rope_settings
from apr.architectures.rule import Rule, Rules, tensor, under, weight
from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import CONFIG, Files, Settings
from apr.tensors.ops import Op, Reshape, Split, Squeeze, Transpose

IMAGE_SIZE = "image_size"
PATCH_SIZE = "patch_size"
POOL_SIZE = "projector.scale_factor"  # A token stands for a square of patches with this side.
TEXT_WIDTH = "projection_dim"
CHANNELS = 3
GELU = ("gelu_pytorch_tanh", "gelu", "gelu_new", "gelu_fast")

_FILTERS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"


class Projector(Architecture):
    """A vision projector. Its settings are those of `vision_config`, and `outer` has all of config.json."""

    name = "clip"  # for every kind of projector
    settings: ClassVar[Mapping[str, Setting]] = {
        LAYERS: Setting("num_hidden_layers"),
        WIDTH: Setting("hidden_size"),
        INNER: Setting("intermediate_size"),
        HEADS: Setting("num_attention_heads"),
        PATCH_SIZE: Setting("patch_size"),
    }
    projector_type: ClassVar[str]
    modules: ClassVar[str]  # a pattern for the start of its tensors' short names
    layer_prefix: ClassVar[str]
    activation = "gelu"  # or "silu"
    may_have_sound: ClassVar[bool] = False  # If so, llama.cpp's converter states a type for each encoder.
    rope_base: ClassVar[float | None] = None  # llama.cpp has no key for it.
    outer_fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # as `fixed`, for the outer config

    def check_fixed(self, config: Settings) -> None:
        super().check_fixed(config)
        rope = rope_settings(config)
        of_rope = (
            {"rope_type": ("axial", "default"), "rope_theta": (self.rope_base,)} if self.rope_base else {}
        )
        for settings, fixed in ((self.outer, self.outer_fixed), (rope, of_rope)):
            for name, allowed in fixed.items():
                if settings.get(name, allowed[0]) not in allowed:
                    raise refusal(name, settings.get(name), f"runs only {allowed[0]!r} in this projector")

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        if not any(re.match(self.modules, name) for name in shapes):
            raise FormatError(f"its {CONFIG} describes a vision encoder, but it has none of its tensors")
        shown = self.measure(TEXT_WIDTH, shapes)
        self.sizes[TEXT_WIDTH] = Settings(self.outer.section("text_config")).count("hidden_size", shown)

    def check(self) -> None:
        width, heads = self.sizes[WIDTH], self.sizes[HEADS]
        if width % heads:
            raise FormatError(f"its vision encoder's {heads} heads cannot share a width of {width} equally")
        if self.rope_base and (head := width // heads) % 4:
            raise UnsupportedError(f"RoPE in two directions needs a head size that 4 divides, found {head}")

    def rules(self) -> Rules:
        yield from self.outer_rules()
        for layer in range(self.sizes[LAYERS]):
            yield from under(f"v.blk.{layer}.", f"{self.layer_prefix}.{layer}.", self.layer_rules(layer))

    @abstractmethod
    def outer_rules(self) -> Rules: ...

    @abstractmethod
    def layer_rules(self, layer: int) -> Rules: ...

    def left_out(self) -> dict[str, str]:
        return {rf"(?!{self.modules}).*": "of the language model (convert without --mmproj to get that)"}

    def keys(self, config: Settings, files: Files) -> dict[str, Any]:
        vision = self.sizes | _normalization(image_processor(files))
        type_key = "vision.projector_type" if self.may_have_sound else "projector_type"
        keys = {"has_vision_encoder": True, type_key: self.projector_type, f"use_{self.activation}": True}
        return keys | {f"vision.{key}": value for key, value in vision.items()}


def patch_convolution(source: str, width: int, patch: int) -> Rule:
    """Return the rule for a linear layer on each patch, whose inputs go pixel by pixel, as a convolution."""
    by_pixel = Reshape((width, patch**2 * CHANNELS), (width, patch**2, CHANNELS))
    shape = width, CHANNELS, patch, patch
    as_squares = Reshape((width, CHANNELS, patch**2), shape)
    return weight("v.patch_embd", source, shape, by_pixel, Transpose(), as_squares)


def frame_convolutions(source: str, width: int, patch: int, *ops: Op) -> Rules:
    """Yield a 2D convolution for each frame of a 3D one over two frames, which `ops` make from `source`."""
    shape = width, CHANNELS, patch, patch
    for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
        yield tensor(name, source, shape, *ops, Split(frame, (1, 1), axis=2), Squeeze(2))


def image_processor(files: Files) -> Settings:
    processor = files.json(_PROCESSOR, dict[str, Any])
    nested = processor.get("image_processor")
    return Settings(
        files.json(_PREPROCESSOR, dict[str, Any]) | processor | (nested if isinstance(nested, dict) else {})
    )


def resampling(processor: Settings, usual: str) -> str:
    """Return llama.cpp's name for the filter with which an image processor resizes."""
    number = processor.get("resample")
    if number is not None and number not in list(_FILTERS):
        raise UnsupportedError(
            f"its image processor sets 'resample' to {number!r:.40}, but llama.cpp has only 2 (bilinear) and "
            "3 (bicubic)"
        )
    return _FILTERS.get(number, usual)


def _normalization(config: Settings) -> dict[str, list[float]]:
    """Return each channel's mean and standard deviation. llama.cpp applies them to pixels from 0 to 1."""
    if config.get("do_pan_and_scan"):
        raise UnsupportedError(
            "its image processor sets 'do_pan_and_scan', but llama.cpp makes no such crops"
        )
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if type(scale) is not float or not math.isclose(scale, 1 / 255, rel_tol=1e-5):
        raise UnsupportedError(f"its image processor scales pixels by {scale!r:.40}, and llama.cpp by 1/255")
    if not config.get("do_normalize", True):
        return {"image_mean": [0.0] * CHANNELS, "image_std": [1.0] * CHANNELS}
    return {
        "image_mean": _by_channel(config, "image_mean", above=-1e30),
        "image_std": _by_channel(config, "image_std", above=0),
    }


def _by_channel(config: Settings, name: str, *, above: float) -> list[float]:
    value = config.get(name)
    if value is None:
        raise FormatError(f"its projector needs {name!r}, from {_PREPROCESSOR} or {_PROCESSOR}")
    values = value if isinstance(value, list) else [value] * CHANNELS
    if len(values) != CHANNELS or not all(type(v) in (int, float) and above < v < 1e30 for v in values):
        raise FormatError(f"its image processor's {name!r} is not valid for 3 channels: {value!r:.60}")
    return list(map(float, values))
