"""An adapter as the GGUF file that llama.cpp's --lora applies at run time."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from apr.architectures.base import Architecture
from apr.architectures.decoder import EMBEDDING, OUTPUT, Decoder
from apr.architectures.keys import as_key
from apr.architectures.rule import chosen
from apr.checkpoints.lora_adapter import Adapter
from apr.checkpoints.lora_files import tokenizer_files
from apr.checkpoints.lora_names import BaseNames
from apr.checkpoints.lora_steps import steps_of, transposed
from apr.constants import GGUF_KEYS_FILE
from apr.errors import UnsupportedError, located, some_of
from apr.formats.gguf.header import KeysFile
from apr.formats.huggingface.config import CONFIG, Files
from apr.mapping.adapter_factors import HOW_TO_MERGE, factors_of, only_by_merging
from apr.mapping.families import family_of_config
from apr.mapping.restore import to_hugging_face
from apr.tensors.ops import Shape
from apr.tensors.recoded import recoded
from apr.tensors.source import Source

# llama.cpp loads an adapter for these weights, but never applies it.
_IGNORED = re.compile(r"(?:position_embd|token_types|per_layer_token_embd|cls|cls\.output)\.weight|.*conv.*")
_ALSO_IGNORED = {
    "deepseek2": re.compile(r"output\.weight|.*\.attn_(?:q|q_[ab]|kv_a_mqa|kv_b|[kv]_b)\.weight")
}


def adapter_to_gguf(adapter: Adapter, base: Source, dtype: str) -> Source:
    """With factors of the floating type `dtype`. Whatever llama.cpp would not apply rightly is an error."""
    if adapter.config.use_dora:
        raise only_by_merging("DoRA")
    with located(f"its base {base.name}"):
        base_config = _config_of(base)
        architecture, tied = _architecture(base_config)
    # Some weights can be stored joined or apart. A GGUF base shows which; else it is as apr would write it.
    is_gguf = EMBEDDING in base.tensors
    rules = list(chosen(architecture.rules(), lambda rule: not is_gguf or rule.gguf in base.tensors))
    shapes = {
        name: shape
        for rule in rules
        for name, shape in zip(rule.source_names(), rule.source_shapes(), strict=True)
    }
    notes = _check_whole(adapter, shapes)
    steps = steps_of(adapter, shapes, base_config.get("model_type"))
    # Adapted output weights need a tensor of their own, and so do the embeddings that they would share.
    shared = (EMBEDDING, OUTPUT) if tied and not getattr(architecture, "needs_output", False) else ()
    ignored = list(filter(None, (_IGNORED, _ALSO_IGNORED.get(architecture.name))))

    alpha, tensors = adapter.config.lora_alpha or 1.0, {}
    for rule in rules:
        if not any(name in steps for name in rule.source_names()):
            continue
        if rule.gguf in shared:
            raise only_by_merging("an update of tied embeddings")
        if any(pattern.fullmatch(rule.gguf) for pattern in ignored) or len(rule.shape) < 2:
            raise only_by_merging(f"an update of {rule.gguf!r}")
        left, right = factors_of(rule, steps, alpha)
        # The embedding's A is looked up by token, so both of its factors are stored transposed.
        a, b = (left, transposed(right)) if rule.gguf == EMBEDDING else (right, left)
        for name, factor in ((f"{rule.gguf}.lora_a", a), (f"{rule.gguf}.lora_b", b)):
            tensors[name] = recoded(factor, dtype, f"{adapter.source.name}: tensor {name!r}")

    general = {"general.architecture": architecture.name, "general.type": "adapter"}
    keys = general | {"adapter.type": "lora", "adapter.lora.alpha": float(alpha)}
    files = {GGUF_KEYS_FILE: KeysFile({name: as_key(value) for name, value in keys.items()})}
    source = adapter.source
    notes.append(f"this is an adapter for llama.cpp's --lora; for a whole model, merge it: {HOW_TO_MERGE}")
    if tokenizer_files(source.files):
        notes.append(
            "llama.cpp will use the base's tokenizer and chat template; only merging takes the adapter's"
        )
    custom = {name: value for name, value in source.metadata.custom.items() if name != "format"}
    return replace(
        source, tensors=tensors, files=files, metadata=replace(source.metadata, custom=custom)
    ).noting(*notes)


def _config_of(base: Source) -> dict[str, Any]:
    if GGUF_KEYS_FILE in base.files and CONFIG not in base.files:
        base = to_hugging_face(base, with_tokenizer=False)
    if CONFIG not in base.files:
        raise UnsupportedError(f"it has neither a {CONFIG} nor the keys of a GGUF model")
    return Files(base.files).json(CONFIG, dict[str, Any])


def _architecture(config: Mapping[str, Any]) -> tuple[Architecture, bool]:
    """The base's family, and whether its embeddings are tied. Its quantization does not matter here."""
    config = {name: value for name, value in config.items() if name != "quantization_config"}
    if "num_local_experts" in config:  # transformers 5 saves the count under this name in every family.
        config.setdefault("num_experts", config["num_local_experts"])
    architecture, settings = family_of_config(config)
    architecture.read_config(settings, {})
    architecture.check()
    return architecture, isinstance(architecture, Decoder) and bool(settings.get("tie_word_embeddings"))


def _check_whole(adapter: Adapter, shapes: Mapping[str, Shape]) -> list[str]:
    """Only the frozen weight that peft saves beside the factors of an embedding or an output is allowed."""
    names, frozen = BaseNames(shapes), []
    for name, tensor in adapter.whole.items():
        (saved_as,), found = tensor.origins, names.find(name)
        if found and shapes[found][1:] == tensor.shape[1:] and shapes[found] != tensor.shape:
            raise only_by_merging(f"a resized vocabulary, as in {saved_as!r}")
        if not (found and saved_as.endswith(".base_layer.weight") and shapes[found] == tensor.shape):
            raise only_by_merging(f"a tensor that is saved whole, such as {saved_as!r}")
        frozen.append(saved_as)
    return [f"left out peft's copy of the base's own weights: {some_of(frozen)}"] if frozen else []
