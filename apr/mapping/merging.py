"""Merges adapters, which name Hugging Face's tensors, into a model that has GGUF's names and row order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from apr.architectures.decoder import OUTPUT, Decoder
from apr.architectures.keys import VOCABULARY
from apr.architectures.pooling import POOLING
from apr.architectures.tokenizer import tokenizer_keys
from apr.checkpoints.lora import merge
from apr.checkpoints.lora_adapter import Adapter
from apr.checkpoints.lora_files import changes_tokens
from apr.errors import UnsupportedError
from apr.formats.gguf.metadata import retyped
from apr.formats.huggingface.config import CONFIG, Files
from apr.mapping.export import export_architecture
from apr.mapping.families import family_of_config
from apr.mapping.restore import to_hugging_face
from apr.metadata.gguf_values import Keys, lookup
from apr.tensors.source import Source

_TOKENIZER = "tokenizer."


def merge_into_gguf(source: Source, adapters: Sequence[Adapter]) -> Source:
    """Restore the model, merge, and export it again. What the adapters do not change stays as it is."""
    new_tokenizer = any(changes_tokens(adapter.source.files) for adapter in adapters)
    bare = replace(source, files={}).with_gguf_keys(source.gguf_keys)
    restored = to_hugging_face(bare, with_tokenizer=new_tokenizer, names_only=True)
    if CONFIG not in restored.files:
        return merge(source, adapters)  # It names no architecture, so its names are the checkpoint's own.
    merged = merge(replace(restored, notes=source.notes), adapters)

    files, notes = Files(merged.files), list(merged.notes)
    architecture, config = family_of_config(files.json(CONFIG, dict[str, Any]))
    own_keys, exported = export_architecture(
        architecture, config, merged, files, may_decode=True, like=source.tensors
    )
    if OUTPUT in exported and isinstance(architecture, Decoder) and not architecture.loads_output:
        raise UnsupportedError(
            "the adapter makes the output layer differ from the embeddings, and llama.cpp runs a "
            f"{architecture.name} model only with the two tied"
        )
    changed = {name for name, tensor in merged.tensors.items() if tensor is not restored.tensors.get(name)}
    tensors = {
        name: tensor
        for name, tensor in source.tensors.items()
        if name in exported or name in architecture.computed
    }
    for name, tensor in exported.items():
        if changed.intersection(tensor.origins) or (tensor.origins and name not in tensors):
            tensors[name] = tensor

    keys, size = dict(source.gguf_keys), architecture.sizes[VOCABULARY]
    if (pooling := f"{architecture.name}.{POOLING}") in own_keys:  # An adapter brought its modules.json.
        keys[pooling] = own_keys[pooling]
    stale: tuple[str, ...] = ()
    if new_tokenizer:
        stale = (_TOKENIZER, f"{architecture.name}.{VOCABULARY}")  # llama.cpp then counts the tokens.
        new = tokenizer_keys(files, config, architecture.name, size, notes)
        kept = {name: value for name, value in keys.items() if not name.startswith(stale)}
        keys = kept | _infill_ids(keys, new) | new
    elif size != source.tensors["token_embd.weight"].shape[0]:
        raise UnsupportedError("the adapter resizes the vocabulary; save its tokenizer in its folder")
    custom = {name: value for name, value in source.metadata.custom.items() if not name.startswith(stale)}
    return replace(
        source.with_gguf_keys(keys),
        tensors=tensors,
        metadata=retyped(replace(source.metadata, custom=custom)),
        notes=notes,
    )


def _infill_ids(old: Keys, new: Keys) -> Keys:
    """Return the fill-in-the-middle ids that still mean the same tokens. No tokenizer's file holds them."""
    ids = {name: lookup(old, name, int) for name in old if name.startswith(f"{_TOKENIZER}ggml.fim_")}
    if not ids:
        return {}
    before, after = (lookup(keys, f"{_TOKENIZER}ggml.tokens", list) for keys in (old, new))
    return {name: old[name] for name, at in ids.items() if before[at : at + 1] == after[at : at + 1]}
