"""Llama, and Mistral, which GGUF does not tell from it."""

from typing import Any, ClassVar

from apr.architectures.decoder import Decoder
from apr.architectures.keys import CONTEXT, HEAD, ROTATED
from apr.architectures.rule import Bias
from apr.formats.huggingface.config import Settings


class LlamaLike(Decoder):
    """The families that llama.cpp runs as it runs Llama."""

    rope_kinds: ClassVar[tuple[str, ...]] = (*Decoder.rope_kinds, "llama3")
    permutes_heads = True
    qkv_bias: ClassVar[Bias] = "optional"
    output_bias: ClassVar[Bias] = "optional"
    mlp_bias: ClassVar[Bias] = "optional"

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        return self.sizes | keys | {ROTATED: self.sizes[HEAD]}  # These have a key for the vocabulary too.


class Llama(LlamaLike):
    name = model_type = "llama"
    classes = ("LlamaForCausalLM", "LlamaModel")
    notes_yarn = True

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        self.notes += window_notes(config, self.sizes[CONTEXT])
        return super().more_keys(keys, config)


class Mistral(Llama):
    classes = ("MistralForCausalLM", "MistralModel")
    defaults = {
        **Llama.defaults,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "use_sliding_window": True,
    }


def window_notes(config: Settings, context: int) -> list[str]:
    window = config.get("sliding_window")
    if config.get("use_sliding_window") and type(window) is int and window < context:
        return [f"GGUF drops its sliding window, so llama.cpp attends differently past {window:,} tokens"]
    return []
