"""Kimi K2, and the language model of Kimi K2.5 and later. It is DeepSeek-V3 under another `model_type`."""

import re

from apr.architectures.deepseek2 import DeepSeekV3


class KimiK2(DeepSeekV3):
    # As published, and as transformers saves it.
    classes = (*DeepSeekV3.classes, "KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")
    outer_defaults = {"tie_word_embeddings": True}

    def short_name(self, name: str) -> str:
        """Also accept `blocks.` for `layers.`, which is how transformers saves the language model."""
        return re.sub(r"^blocks\.", "layers.", super().short_name(name))
