"""A model that came from GGUF, as a Hugging Face model again."""

import json
from array import array
from dataclasses import replace
from typing import Any

from apr.architectures.rope import DIVISORS, Rope, restore_rope
from apr.architectures.rules import (
    ARCHITECTURES,
    CONTEXT,
    HEAD,
    LAYERS,
    OUTPUT,
    VOCABULARY,
    Architecture,
)
from apr.constants import GGUF_KEYS_FILE
from apr.errors import FormatError, UnsupportedError, located
from apr.formats.gguf.header import read_keys
from apr.formats.gguf.metadata import RETYPED, with_metadata
from apr.formats.gguf.values import Keys, lookup
from apr.formats.huggingface.config import CONFIG
from apr.mapping import weights
from apr.mapping.hyperparameters import restore_sizes
from apr.tensors.data import in_memory
from apr.tensors.source import Source, Tensor
from apr.tokenizers.restore import restore_tokenizer


def to_hugging_face(source: Source) -> Source:
    """The source with Hugging Face's names and order, a config and a tokenizer, in place of GGUF's keys."""
    files = {path: data for path, data in source.files.items() if path != GGUF_KEYS_FILE}
    with located(source.name):
        keys = with_metadata(read_keys(source.files[GGUF_KEYS_FILE]), source.metadata)
        name = lookup(keys, "general.architecture", str, None)
        if name is None:
            note = f"it names no architecture, so the folder gets no {CONFIG}"
            return replace(source, files=files, notes=[*source.notes, note])
        if name not in ARCHITECTURES:
            raise UnsupportedError(
                f"its architecture is {name!r:.60}, and only {', '.join(ARCHITECTURES)} can be restored as "
                "a Hugging Face model. To get its tensors as they are, convert to .safetensors"
            )
        tensors, config, size = _restore_model(source, ARCHITECTURES[name], keys)
        tokenizer = restore_tokenizer(keys, size)
    documents = {CONFIG: config | tokenizer.ids, **tokenizer.files}
    for path, document in documents.items():
        text = document if isinstance(document, str) else json.dumps(document, ensure_ascii=False, indent=2)
        files.setdefault(path, in_memory(text.encode()))
    # What the config and the tokenizer now hold must not come back later as metadata that overrides them.
    spent = (f"{name}.", "general.", "tokenizer.", "quantize.", RETYPED)
    custom = {key: value for key, value in source.metadata.custom.items() if not key.startswith(spent)}
    return replace(source, tensors=tensors, files=files, metadata=replace(source.metadata, custom=custom))


def _restore_model(
    source: Source, architecture: Architecture, keys: Keys
) -> tuple[dict[str, Tensor], dict[str, Any], int]:
    prefix = f"{architecture.name}."
    own = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
    if lookup(own, "expert_count", int, 0):
        raise UnsupportedError(
            "it is a mixture of experts, which cannot be restored as a Hugging Face model. "
            "To get its tensors as they are, convert to .safetensors"
        )
    tensors = dict(source.tensors)
    divisors = tensors.pop(DIVISORS, None) if architecture.rope else None
    sizes = restore_sizes(architecture, own, weights.sizes_in(tensors, architecture, from_gguf=True))
    restored = weights.from_gguf(tensors, architecture, sizes, source.name)

    model_type, class_name = next(iter(architecture.classes.items()))
    config: dict[str, Any] = {"architectures": [class_name], "model_type": model_type}
    config |= {name: sizes[key] for key, name in architecture.settings.items()}
    config |= {name: allowed[0] for name, allowed in architecture.fixed.items()}
    config["tie_word_embeddings"] = OUTPUT not in tensors
    for setting, group in (("attention_bias", "attn_"), ("mlp_bias", "ffn_")):
        optional = [
            f"{module.gguf}.bias" in tensors
            for module in architecture.modules_of(sizes[LAYERS])
            if module.bias == "optional" and group in module.gguf
        ]
        if any(optional) and not all(optional):
            raise UnsupportedError(f"only some of its {group}* layers have a bias, which no config can say")
        if optional:
            config[setting] = optional[0]
    if architecture.rope:
        config |= restore_rope(Rope(own, _divisors(divisors, sizes[HEAD])), sizes[HEAD], sizes[CONTEXT])
    return restored, config, sizes[VOCABULARY]


def _divisors(tensor: Tensor | None, head_size: int) -> list[float]:
    if tensor is None:
        return []
    if (tensor.dtype, tensor.shape) != ("F32", (head_size // 2,)):
        raise FormatError(
            f"tensor {DIVISORS!r}: expected F32 [{head_size // 2}], found {tensor.dtype} {list(tensor.shape)}"
        )
    return array("f", tensor.data.read()).tolist()
