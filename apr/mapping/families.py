"""Finds a model's family, from its config.json or from its GGUF keys."""

from collections.abc import Mapping
from typing import Any

from apr.architectures import FAMILIES, PROJECTORS, Family
from apr.architectures.base import Architecture
from apr.architectures.decoder import Decoder
from apr.architectures.keys import EXPERTS
from apr.architectures.multimodal import text_settings
from apr.architectures.projector import Projector
from apr.errors import UnsupportedError
from apr.formats.huggingface.config import CONFIG, Settings
from apr.metadata.gguf_values import Keys, lookup

_AS_THEY_ARE = "To get its tensors as they are, convert to .safetensors"


def family_of_config(config: Mapping[str, Any]) -> tuple[Architecture, Settings]:
    """Return the model's family, and its language model's settings with that family's defaults."""
    listed = config.get("architectures")
    class_name = str(listed[0]) if listed and isinstance(listed, list) else ""
    outer = Settings(config)
    text = Settings(outer.section("text_config"))
    model_types = [each.get("model_type") for each in (outer, text) if each.get("model_type") is not None]
    for family in FAMILIES if class_name or model_types else ():
        if all(model_type in family.model_types for model_type in model_types):
            architecture = family.load()
            if not class_name or class_name.lower() in map(str.lower, architecture.classes):
                return _with_settings(architecture(), config)
    known = ", ".join(dict.fromkeys(family.model_types[0] for family in FAMILIES))
    raise UnsupportedError(
        f"its architecture is {class_name!r:.80} of model_type {config.get('model_type')!r:.40}, and "
        f"GGUF export knows the language models of {known}. "
        "Use llama.cpp's converter, and then quantize its file with apr"
    )


def _with_settings(architecture: Architecture, config: Mapping[str, Any]) -> tuple[Architecture, Settings]:
    if config.get("text_config") and config.get("model_type") != architecture.model_type:
        architecture.outer = Settings(config)
        config = text_settings(architecture.outer, architecture.outer_defaults)
    return architecture, architecture.known_settings(config)


def projector_of_config(config: Mapping[str, Any]) -> tuple[Projector, Settings]:
    """Return a multimodal model's projector, and its settings with that projector's defaults."""
    outer = Settings(config)
    if outer.get("vision_config") is None:
        raise UnsupportedError(f"it has no vision part for --mmproj: its {CONFIG} has no 'vision_config'")
    for family in PROJECTORS:
        if outer.get("model_type") in family.model_types:
            projector = family.load()()
            assert isinstance(projector, Projector)
            projector.outer = outer
            return projector, projector.known_settings(outer.section("vision_config"))
    known = ", ".join(model_type for family in PROJECTORS for model_type in family.model_types)
    raise UnsupportedError(
        f"its model_type is {outer.get('model_type')!r:.40}, and GGUF export knows the vision projectors of "
        f"{known}. Use llama.cpp's converter with --mmproj"
    )


def restorer(family: Family) -> type[Decoder] | None:
    """Return the family's class if it can restore GGUF files, or None, as for an encoder."""
    architecture = family.load()
    return architecture if issubclass(architecture, Decoder) and architecture.restorable else None


def family_of_keys(name: str, keys: Keys) -> Decoder:
    """Return the family that restores a GGUF file of the architecture `name`. The keys lack that prefix."""
    candidates = [decoder for family in FAMILIES if family.gguf == name and (decoder := restorer(family))]
    if not candidates:
        known = dict.fromkeys(family.gguf for family in FAMILIES if restorer(family))
        raise UnsupportedError(
            f"its architecture is {name!r:.60}, and only {', '.join(known)} can be restored as "
            f"a Hugging Face model. {_AS_THEY_ARE}"
        )
    for architecture in candidates:
        if architecture.restores(keys):
            return architecture()
    kind = "mixture of experts" if lookup(keys, EXPERTS, int, 0) else "model"
    raise UnsupportedError(
        f"it is a kind of {name} {kind} that cannot be restored as a Hugging Face model. {_AS_THEY_ARE}"
    )
