"""Converts a LoRA adapter to the GGUF file that llama.cpp's --lora applies at run time.

llama.cpp takes only the factors from an adapter, so everything else in it must equal the base's.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from apr.architectures.base import Architecture
from apr.architectures.decoder import EMBEDDING, OUTPUT, Decoder
from apr.architectures.keys import VOCABULARY, as_key
from apr.architectures.pooling import POOLING, read_pooling
from apr.architectures.rule import chosen
from apr.architectures.tokenizer import tokenizer_keys
from apr.checkpoints import unpack
from apr.checkpoints.lora_adapter import Adapter
from apr.checkpoints.lora_data import as_floats
from apr.checkpoints.lora_files import has_vocabulary, same_files, tokenizer_files, with_tokenizer
from apr.checkpoints.lora_names import BaseNames, is_embedding, is_frozen_copy, is_output
from apr.checkpoints.lora_steps import steps_of, transposed
from apr.errors import FormatError, UnsupportedError, located
from apr.formats.huggingface.attachments import MODULES
from apr.formats.huggingface.config import CONFIG, Files, Settings
from apr.mapping.adapter_factors import HOW_TO_MERGE, factors_of, only_by_merging
from apr.mapping.families import family_of_config
from apr.mapping.restore import to_hugging_face
from apr.metadata.gguf_values import lookup
from apr.tensors.data import Data
from apr.tensors.ops import Shape
from apr.tensors.recoded import recoded
from apr.tensors.source import Naming, Source, Tensor
from apr.tokenizers.vocabulary import MATCHED_WHOLE, PREFIX

# llama.cpp loads an adapter for these weights, but never applies it.
_IGNORED = re.compile(r"(?:position_embd|token_types|per_layer_token_embd|cls|cls\.output)\.weight|.*conv.*")

# These GGUF keys describe a tokenizer. The padding token is not here, since llama.cpp pads nothing.
# Nor is the rule for splitting, which transformers rewrites whenever it saves some tokenizers.
_TOKENIZER_KEYS = {
    "vocabulary": ("tokens", "merges"),
    "end token": ("eos_token_id", "add_eos_token"),
    "start token": ("bos_token_id", "add_bos_token"),
}


def adapter_to_gguf(adapter: Adapter, base: Source, dtype: str) -> Source:
    """Return the adapter for GGUF, with factors of `dtype`. Raise if llama.cpp would apply it wrongly."""
    if adapter.config.use_dora:
        raise only_by_merging("DoRA")
    with located(f"its base {base.name}"):
        has_tokenizer = bool(tokenizer_files(adapter.source.files))
        restored = to_hugging_face(base, with_tokenizer=has_tokenizer, names_only=True)
        if CONFIG not in restored.files:
            raise UnsupportedError(f"it has neither a {CONFIG} nor the keys of a GGUF model")
        base_config = Files(restored.files).json(CONFIG, dict[str, Any])
        architecture, settings = _architecture(base_config)
    # Some weights can be stored joined or apart. A GGUF base shows which, or apr's default applies.
    is_gguf = base.naming is Naming.GGUF
    rules = list(chosen(architecture.rules(), lambda rule: not is_gguf or rule.gguf in base.tensors))
    shapes = {
        name: shape
        for rule in rules
        for name, shape in zip(rule.source_names(), rule.source_shapes(), strict=True)
    }
    _check_whole(adapter, restored, shapes)
    notes: list[str] = []
    steps = steps_of(adapter, shapes, base_config.get("model_type"), notes)
    # Where one GGUF tensor is both the embeddings and the output layer, neither can have its own update.
    may_share = isinstance(architecture, Decoder) and not architecture.needs_output
    shared = (EMBEDDING, OUTPUT) if may_share and settings.get("tie_word_embeddings") else ()
    ignored = _IGNORED, re.compile(architecture.ignores_adapters)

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

    _check_tokenizer(adapter.source, restored, architecture, settings)
    _check_pooling(adapter.source, base, architecture)
    # A GGUF base may have come back as a plainer family, but llama.cpp needs the base's own name.
    name = lookup(base.gguf_keys if is_gguf else {}, "general.architecture", str, architecture.name)
    general = {"general.architecture": name, "general.type": "adapter"}
    keys = general | {"adapter.type": "lora", "adapter.lora.alpha": float(alpha)}
    source = adapter.source
    note = f"this is an adapter for llama.cpp's --lora; for a whole model, merge it: {HOW_TO_MERGE}"
    custom = {name: value for name, value in source.metadata.custom.items() if name != "format"}
    source = replace(source, tensors=tensors, files={}, metadata=replace(source.metadata, custom=custom))
    return source.with_gguf_keys({name: as_key(value) for name, value in keys.items()}).noting(*notes, note)


def _architecture(config: Mapping[str, Any]) -> tuple[Architecture, Settings]:
    """Return the base's family and its language model's settings. Its quantization does not matter here."""
    config = {name: value for name, value in config.items() if name != "quantization_config"}
    architecture, settings = family_of_config(config)
    architecture.read_config(settings, {})
    architecture.check()
    return architecture, settings


def _check_tokenizer(adapter: Source, base: Source, architecture: Architecture, config: Settings) -> None:
    """Refuse an adapter whose tokenizer differs from that of `base`, which has Hugging Face's files."""
    own = tokenizer_files(adapter.files)
    if not own or same_files(own, tokenizer_files(base.files)):
        return
    if not has_vocabulary(base.files):
        raise FormatError(
            f"it has a tokenizer, and its base {base.name} has none to compare that with; "
            "give --base (base=) the model with its tokenizer"
        )
    with located(f"its base {base.name}"):
        before = _tokenizer_traits(base.files, architecture, config)
    after = _tokenizer_traits(with_tokenizer(base.files, adapter.files), architecture, config)
    if changed := [trait for trait in before if before[trait] != after[trait]]:
        raise UnsupportedError(
            f"its tokenizer has another {' and '.join(changed)} than the base's, and llama.cpp's --lora "
            f"would use the base's. Merge the adapter instead: {HOW_TO_MERGE}. Or, if the base's is right "
            f"for it, remove {', '.join(own)} from the adapter"
        )


def _tokenizer_traits(
    files: Mapping[str, Data], architecture: Architecture, config: Settings
) -> dict[str, list[object]]:
    size = architecture.sizes[VOCABULARY]
    keys = tokenizer_keys(Files(files), config, architecture.name, size, [], usual_form=True)
    traits: dict[str, list[object]] = {
        trait: [keys.get(PREFIX + name) for name in names] for trait, names in _TOKENIZER_KEYS.items()
    }
    traits["vocabulary"] += [kind in MATCHED_WHOLE for kind in lookup(keys, f"{PREFIX}token_type", list)]
    templates = sorted(name for name in keys if name.startswith("tokenizer.chat_template"))
    return traits | {"chat template": [(name, keys[name]) for name in templates]}


def _check_pooling(adapter: Source, base: Source, architecture: Architecture) -> None:
    """Refuse an adapter that sentence-transformers saved with other modules than its base has."""
    if MODULES not in adapter.files:
        return
    if base.naming is Naming.GGUF:
        before = lookup(base.gguf_keys, f"{architecture.name}.{POOLING}", int, None)
    else:
        with located(f"its base {base.name}"):
            before = read_pooling(Files(base.files))
    if read_pooling(Files(adapter.files)) != before:
        raise only_by_merging("another pooling than the base's")


def _check_whole(adapter: Adapter, base: Source, shapes: Mapping[str, Shape]) -> None:
    """Refuse any whole tensor but the frozen copy of an embedding or output layer that peft saves.

    Its rows for new tokens may have been set before training, so it is compared with the base's.
    """
    names = BaseNames(shapes)
    for name, tensor in adapter.whole.items():
        (saved_as,), found = tensor.origins, names.find(name)
        if found and shapes[found][1:] == tensor.shape[1:] and shapes[found] != tensor.shape:
            raise only_by_merging(f"a resized vocabulary, as in {saved_as!r}")
        if not (found and is_frozen_copy(saved_as) and shapes[found] == tensor.shape):
            raise only_by_merging(f"a tensor that is saved whole, such as {saved_as!r}")
        weights = unpack(base).tensors
        stored = BaseNames(weights).find(name)
        if stored is None and is_output(name):  # The output is tied to the embedding.
            stored = next(filter(is_embedding, weights), None)
        original = weights[stored] if stored else None
        if original is None or original.shape != tensor.shape:
            raise FormatError(
                f"its base {base.name} has no weight to compare {saved_as!r} with; "
                "give --base (base=) the model with its weights"
            )
        base.allow_decoding(original.data.size)
        if not _equal_but_for_rounding(tensor, original):
            raise only_by_merging(f"a weight that differs from the base's, such as {saved_as!r}")


def _equal_but_for_rounding(copy: Tensor, original: Tensor) -> bool:
    """Return whether each row differs only as 16-bit floats, or the original's blocks, would round it."""
    import numpy as np

    bits = 8 * original.data.size / original.elements
    tolerance, columns = min(max(8 * 2**-bits, 0.02), 0.75), original.shape[-1]
    ours, theirs = as_floats(copy).data, as_floats(original).data
    step = 4 * columns * max(1, ours.step // (4 * columns))
    for start in range(0, ours.size, step):
        stop = min(start + step, ours.size)
        with ours.borrow(start, stop) as one, theirs.borrow(start, stop) as other:
            rows, expected = (np.frombuffer(each, "<f4").reshape(-1, columns) for each in (one, other))
            # Rows that were never trained can be too small for float16.
            limit = tolerance * np.linalg.norm(rows, axis=1) + 1e-5 * columns**0.5
            if not (np.linalg.norm(rows - expected, axis=1) <= limit).all():
                return False
    return True
