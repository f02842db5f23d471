"""Qwen3's dense models."""

from apr.architectures.qwen2 import Qwen


class Qwen3(Qwen):
    name = model_type = "qwen3"
    classes = ("Qwen3ForCausalLM", "Qwen3Model")
    defaults = {**Qwen.defaults, "head_dim": 128}
    head_norms = True
