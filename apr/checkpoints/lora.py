"""Merges LoRA adapters (Hu et al., 2021) into a model that has Hugging Face's names and plain weights.

First the tensors that the adapters hold whole replace the base's. Then each adapter's steps apply, in order.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from apr.checkpoints.lora_adapter import Adapter
from apr.checkpoints.lora_data import Rows, Step, as_floats, with_steps
from apr.checkpoints.lora_files import (
    has_vocabulary,
    with_end_tokens,
    with_pipeline,
    with_settings,
    with_tuned_tokenizer,
)
from apr.checkpoints.lora_names import BaseNames, is_embedding, is_frozen_copy, is_output
from apr.checkpoints.lora_steps import steps_of
from apr.errors import FormatError, UnsupportedError, located, some_of
from apr.formats.huggingface.config import CONFIG, Files, Settings
from apr.tensors.source import Source, Tensor

_OUTPUT = "lm_head.weight"
_WITH_HEAD = re.compile("CausalLM|LMHead|ConditionalGeneration")


def merge(source: Source, adapters: Sequence[Adapter]) -> Source:
    """Return the merged model. Each changed tensor is F32, with the base's type in its `rounds_to`."""
    outer = Settings(Files(source.files).json(CONFIG, dict[str, Any]))
    config = Settings(outer.section("text_config") | outer.values)
    embedding, output = _tied_pair(source.tensors, config)
    base = dict(source.tensors)
    if embedding:  # An adapter is trained on the two as separate modules.
        base[output] = base[embedding]

    whole = _replacements(base, adapters, embedding, output)
    shapes = {name: whole.get(name, tensor).shape for name, tensor in base.items()}
    steps: dict[str, list[Step]] = defaultdict(list)
    notes: list[str] = []
    for adapter in adapters:
        own = steps_of(adapter, shapes, config.get("model_type"), notes)
        if embedding in own and output not in own:
            tying = adapter.config.ensure_weight_tying
            own[output] = [step for step in own[embedding] if tying or isinstance(step, Rows)]
        for name in own:
            steps[name] += own[name]
        notes.append(_summary(adapter, sum(map(bool, own.values()))))

    lacks_tokens = has_vocabulary(source.files) and not any(has_vocabulary(a.source.files) for a in adapters)
    settings = _vocabulary_setting(base, shapes, may_grow=not lacks_tokens)
    inputs = ((whole.get(name, base[name]), *steps[name]) for name in (embedding, output))
    stays_tied = bool(embedding) and same(*inputs)  # Both start from equal values and take equal steps.
    changed = [
        name for name in base if (name in whole or steps[name]) and not (stays_tied and name == output)
    ]
    tensors = dict(source.tensors)
    for name in changed:
        tensors[name] = _merged(base[name], whole.get(name), steps[name], f"{source.name}: tensor {name!r}")
    if stays_tied and embedding in changed and output in tensors:
        tensors[output] = tensors[embedding]._replace(alias=embedding)
        tensors[output] = tensors.pop(output)  # An alias comes after its tensor.
    elif embedding and not stays_tied:
        tensors[output] = (tensors[output] if output in changed else base[output])._replace(alias=None)
        settings["tie_word_embeddings"] = False
        notes.append(f"the adapter was trained with {output!r} unlike the embeddings, so they are now untied")
    _release_aliases(tensors)

    if decoded := [name for name in changed if base[name].decodable_type().quantized]:
        notes.append(f"decoded {len(decoded)} quantized weights to merge into them, so their error stays")
    sources = [adapter.source for adapter in adapters]
    files = with_end_tokens(with_tuned_tokenizer(source.files, sources, notes), sources, notes)
    files = with_pipeline(files, sources)
    if "vocab_size" in settings:
        notes.append(f"the vocabulary is resized to {settings['vocab_size']:,} tokens")
    return replace(source, tensors=tensors, files=with_settings(files, settings)).noting(*notes)


def _tied_pair(tensors: Mapping[str, Tensor], config: Settings) -> tuple[str, str]:
    """Return the names of the embedding and of the output that is tied to it, or two empty strings."""
    names = BaseNames(tensors)
    found = (names.find(name) for name in ("embed_tokens.weight", "wte.weight"))
    embedding, output = next(filter(None, found), ""), names.find(_OUTPUT)
    if not embedding:
        return "", ""
    if output is None:
        has_head = _WITH_HEAD.search(str(config.get("architectures", "CausalLM")))
        return (embedding, _OUTPUT) if has_head and config.get("tie_word_embeddings", True) else ("", "")
    is_alias = (tensors[output].alias or output) == (tensors[embedding].alias or embedding)
    is_copy = config.get("tie_word_embeddings") and same(tensors[output], tensors[embedding])
    return (embedding, output) if is_alias or is_copy else ("", "")


def _replacements(
    base: Mapping[str, Tensor], adapters: Sequence[Adapter], embedding: str, output: str
) -> dict[str, Tensor]:
    """Return the tensors that the adapters hold whole, by the name of the base's that each replaces."""
    names, whole = BaseNames(base), dict[str, Tensor]()
    for adapter in adapters:
        own = {}
        for saved_as, tensor in adapter.whole.items():
            with located(f"{adapter.source.name}: tensor {tensor.origins[0]!r}"):
                name = names.require(saved_as)
                _check_replacement(name, base[name], tensor)
            own[name] = tensor
        # A trained copy of the embeddings is untied from the output. A resized or frozen one stays tied.
        saved = (module.rpartition(".")[2] for module in adapter.config.modules_to_save)
        trained = any(embedding.endswith(f"{module}.weight") for module in saved)
        if embedding in own and (adapter.config.ensure_weight_tying or not trained):
            own.setdefault(output, own[embedding])
        if output in own and is_frozen_copy(own[output].origins[0]):
            own.setdefault(embedding, own[output])
        for name, tensor in own.items():
            if not same(whole.setdefault(name, tensor), tensor):
                raise UnsupportedError(
                    f"{adapter.source.name} and an earlier adapter each hold their own {name!r}, "
                    "and only one could be kept"
                )
    return whole


def _check_replacement(name: str, old: Tensor, new: Tensor) -> None:
    fixed = 1 if is_embedding(name) or is_output(name) else 0  # The vocabulary may have another size.
    if len(new.shape) != len(old.shape) or new.shape[fixed:] != old.shape[fixed:]:
        raise FormatError(
            f"its shape is {list(new.shape)}, but the base's {name!r} has {list(old.shape)}; "
            "is the adapter for another model?"
        )


def _vocabulary_setting(
    base: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], *, may_grow: bool
) -> dict[str, Any]:
    resized = [name for name in base if shapes[name] != base[name].shape]
    if not resized:
        return {}
    old, new = base[resized[0]].shape[:1], shapes[resized[0]][:1]
    vocabulary = [name for name in base if is_embedding(name) or is_output(name)]
    if others := [name for name in vocabulary if base[name].shape[:1] == old and shapes[name][:1] != new]:
        raise FormatError(
            f"the adapter resizes {resized[0]!r} to {new[0]:,} tokens, but not {some_of(others)}; "
            "have peft save it with save_embedding_layers=True"
        )
    if new > old and not may_grow:
        raise FormatError(
            f"the adapter grows the vocabulary from {old[0]:,} to {new[0]:,} tokens, but has no tokenizer; "
            "save the one that it was trained with in its folder"
        )
    return {"vocab_size": new[0]}


def _merged(base: Tensor, replacement: Tensor | None, steps: Sequence[Step], place: str) -> Tensor:
    with located(place):
        dtype = base.decodable_type()
        if not (dtype.floating or dtype.quantized):
            raise UnsupportedError(f"an adapter cannot be merged into {base.dtype} values")
    merged = with_steps(replacement or base, steps, place)
    # Blocks or 8-bit floats would round away much of what an adapter changes.
    usual = base.dtype if dtype.floating and dtype.block_bytes > 1 else "F16"
    return base._replace(
        dtype="F32", shape=merged.shape, data=merged.data, alias=None, rounds_to=base.rounds_to or usual
    )


def _release_aliases(tensors: dict[str, Tensor]) -> None:
    """Turn each alias whose target has changed into a tensor of its own, with the old bytes."""
    for name, tensor in tensors.items():
        if tensor.alias and (tensor.data is not tensors[tensor.alias].data or tensors[tensor.alias].alias):
            tensors[name] = tensor._replace(alias=None)


def same(one: object, other: object) -> bool:
    """Return whether two tensors, two steps, or two tuples of those have equal values."""
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and as_floats(one).data.same_bytes(as_floats(other).data)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return type(one) is type(other) and len(one) == len(other) and all(map(same, one, other))
    return one == other


def _summary(adapter: Adapter, updated: int) -> str:
    kind = "DoRA" if adapter.config.use_dora else "LoRA"
    text = f"merged {adapter.source.name}: {kind} on {updated:,} tensor{'' if updated == 1 else 's'}"
    if adapter.scale != 1:
        text += f" at the scale {adapter.scale:g}"
    if adapter.whole:
        text += f", and {len(adapter.whole):,} replaced whole" + ("" if adapter.scale == 1 else ", unscaled")
    return text
