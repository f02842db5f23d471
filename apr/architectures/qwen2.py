"""Qwen1.5, Qwen2 and Qwen2.5."""

from typing import Any

from apr.architectures.decoder import Decoder
from apr.architectures.keys import CONTEXT
from apr.architectures.llama import window_notes
from apr.formats.huggingface.config import Settings


class Qwen(Decoder):
    defaults = {**Decoder.defaults, "max_position_embeddings": 32768}
    notes_yarn = True

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        self.notes += window_notes(config, self.sizes[CONTEXT])
        return keys


class Qwen2(Qwen):
    name = model_type = "qwen2"
    classes = ("Qwen2ForCausalLM", "Qwen2Model")
    qkv_bias = "always"

    def check(self) -> None:
        super().check()
        self.check_heads_fill_width()
