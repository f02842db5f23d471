"""The GGUF names of a Hugging Face model's tensors, for a conversion that does not rename them."""

from contextlib import suppress
from typing import Any

from apr.architectures.rules import gguf_weight
from apr.errors import AprError
from apr.formats.huggingface.config import CONFIG, Files
from apr.mapping.hyperparameters import find_architecture
from apr.tensors.roles import Counterpart
from apr.tensors.source import Source


def find_counterparts(source: Source) -> tuple[str | None, dict[str, Counterpart]]:
    """llama.cpp's name for the architecture, if the config names a known decoder, and the counterparts.

    Without such a config, a name that any architecture uses is taken to mean the same here.
    """
    architecture = None
    if CONFIG in source.files:
        with suppress(AprError):  # Any model can be stored as it is, whatever its config says.
            architecture = find_architecture(Files(source.files).json(CONFIG, dict[str, Any]))[0].name
    found = {name: gguf_weight(name) for name in source.tensors}
    return architecture, {name: Counterpart(*weight) for name, weight in found.items() if weight}
