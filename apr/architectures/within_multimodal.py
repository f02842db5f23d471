"""The language models that transformers can run only as a part of a multimodal model."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from apr.architectures.decoder import Decoder
from apr.metadata.gguf_values import Keys
from apr.tensors.ops import Shape
from apr.tensors.ops.views import Zeros
from apr.tensors.source import Tensor


class WithinMultimodal(Decoder):
    """A decoder that is restored from GGUF as its multimodal model, with a vision tower of a few zeros."""

    outer_type: ClassVar[str]  # the multimodal model's `model_type`
    empty_tower: ClassVar[Mapping[str, Any]]  # the outer config's settings for a tower with no layers

    @abstractmethod
    def tower_shapes(self) -> dict[str, Shape]:
        """Return the shapes of the `empty_tower`'s tensors, by short name."""

    def full_name(self, short: str) -> str:
        is_outside = short.startswith((*self.unprefixed, "visual.", "vision_"))
        return super().full_name(short if is_outside else f"language_model.{short}")

    def added_tensors(self, keys: Keys) -> dict[str, Tensor]:
        self.notes.append(
            f"transformers has no class for the language model of {self.outer_type} alone, so it gets a "
            "vision tower of a few zeros, and reads only text"
        )
        shapes = self.tower_shapes()
        return {name: Tensor("F32", shape, Zeros(4 * math.prod(shape))) for name, shape in shapes.items()}

    def whole_config(self, config: dict[str, Any]) -> dict[str, Any]:
        text = {"pad_token_id": None} | config  # transformers' default may lie past a smaller vocabulary.
        outer = {"architectures": text.pop("architectures"), "model_type": self.outer_type}
        tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
        return {**outer, **tied, **self.empty_tower, "text_config": text}
