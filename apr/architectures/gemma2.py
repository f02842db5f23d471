"""Gemma 2. A norm precedes and follows each block, and tanh caps the attention scores and the logits."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from apr.architectures.base import refusal
from apr.architectures.decoder import EMBEDDING, OUTPUT, Decoder, SandwichNorms
from apr.architectures.keys import HEAD, HEADS, LAYERS, WIDTH, WINDOW, Setting, as_key
from apr.architectures.windows import Windowed
from apr.errors import UnsupportedError
from apr.formats.huggingface.config import Files, Settings
from apr.metadata.gguf_values import Keys
from apr.tensors.source import Source, Tensor

SOFTCAP, ATTENTION_SOFTCAP = "final_logit_softcapping", "attn_logit_softcapping"
_QUERY_SCALE = "query_pre_attn_scalar"
_USUAL_CAPS = {SOFTCAP: 30.0, ATTENTION_SOFTCAP: 50.0}  # in llama.cpp and in transformers
_USUAL_WINDOW = 4096


class Gemma(Windowed, SandwichNorms):
    """What Gemma 2 and Gemma 3 have in common."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Decoder.defaults,
        "tie_word_embeddings": True,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        _QUERY_SCALE: 256,
        "sliding_window": _USUAL_WINDOW,
    }
    fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
        "attention_bias": (False,),
        "use_bidirectional_attention": (False,),
    }
    norms_add_one = True
    layers_of_27b: ClassVar[int]

    def query_scale(self) -> int:
        """Return the scale that llama.cpp uses. No key holds it: it tells the 27B model by its depth."""
        sizes = self.sizes
        return int(sizes[WIDTH] // sizes[HEADS] if sizes[LAYERS] == self.layers_of_27b else sizes[HEAD])

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        if config.number(_QUERY_SCALE) != self.query_scale():
            raise refusal(_QUERY_SCALE, config.get(_QUERY_SCALE), f"uses {self.query_scale()} here")
        return super().more_keys(keys, config)

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        return super().config(keys, tensors) | {_QUERY_SCALE: self.query_scale()}


class Gemma2(Gemma):
    name = model_type = "gemma2"
    classes = ("Gemma2ForCausalLM", "Gemma2Model")
    settings = {**Decoder.settings, **{cap: Setting(cap, float) for cap in _USUAL_CAPS}}
    defaults = {**Gemma.defaults, **_USUAL_CAPS, "max_position_embeddings": 8192}
    layers_of_27b = 46
    loads_output = False

    def check_fixed(self, config: Settings) -> None:
        super().check_fixed(config)
        for cap in sorted(config.nulls & _USUAL_CAPS.keys()):
            raise refusal(cap, None, "always applies that cap")

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        self.check_both_kinds(self.sliding)
        return super().more_keys(keys, config)

    def finish(self, source: Source, files: Files, keys: Keys, tensors: dict[str, Tensor]) -> None:
        """Drop an output layer that repeats the embeddings, as some fine-tunes have. Refuse any other."""
        output, embedding = tensors.pop(OUTPUT, None), tensors[EMBEDDING]
        if output and not (output.dtype == embedding.dtype and output.data.same_bytes(embedding.data)):
            raise UnsupportedError(
                "its 'lm_head.weight' differs from its embeddings, and llama.cpp runs a gemma2 model only "
                "with the two tied"
            )

    def read_keys(self, keys: Keys, shown: Mapping[str, int]) -> None:
        usual = {key: as_key(value) for key, value in (_USUAL_CAPS | {WINDOW: _USUAL_WINDOW}).items()}
        super().read_keys(usual | keys, shown)
