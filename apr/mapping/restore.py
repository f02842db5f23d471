"""Turns a model that came from GGUF back into a Hugging Face model."""

import json
from array import array
from dataclasses import replace
from typing import Any

from apr.architectures.decoder import EMBEDDING, Decoder
from apr.architectures.keys import VOCABULARY, WIDTH
from apr.architectures.loader import first_difference, is_close, without_prefix
from apr.architectures.pooling import POOLING
from apr.errors import FormatError, UnsupportedError, located
from apr.formats.gguf.metadata import RETYPED, with_metadata
from apr.formats.huggingface.config import CONFIG, GENERATION_CONFIG, Files
from apr.mapping import weights
from apr.mapping.export import export_architecture
from apr.mapping.families import family_of_keys
from apr.mapping.provenance import restored_card
from apr.mapping.sampling import restored_sampling
from apr.metadata.gguf_values import Keys, lookup
from apr.tensors.data import in_memory
from apr.tensors.source import Naming, Source, Tensor
from apr.tokenizers.restore import restore_tokenizer

_ROTATION = "prism.hadamard."

_POOLING_MODES = {1: "mean_tokens", 2: "cls_token", 3: "lasttoken"}
_NO_POOLING = (0, -1, 0xFFFFFFFF)
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def to_hugging_face(source: Source, *, with_tokenizer: bool = True, names_only: bool = False) -> Source:
    """Give a model Hugging Face's names and row order, and replace GGUF's keys by a config and a tokenizer.

    A source that has no keys, or has Hugging Face's names already, is returned as it is.
    It is an error if transformers would not compute from the result what llama.cpp does from the source.
    A caller that will neither run nor save the config can waive that, with `names_only`.
    """
    if not source.has_gguf_keys or source.naming is Naming.HUGGING_FACE:
        return source
    files = dict(source.without_gguf_keys().files)
    with located(source.name):
        keys = with_metadata(source.gguf_keys, source.metadata)
        name = lookup(keys, "general.architecture", str, None)
        if name is None:
            note = f"it names no architecture, so the folder gets no {CONFIG}"
            return replace(source, files=files, notes=[*source.notes, note])
        if any(key.startswith(_ROTATION) for key in keys):
            raise UnsupportedError(f"its weights are rotated ({_ROTATION}*), which only llama.cpp undoes")
        own = without_prefix(keys, name)
        architecture = family_of_keys(name, own)
        modules = {} if names_only else _pooling_files(own)
        tensors, config = _restore_model(source, architecture, own)
        if not names_only:
            _check_restored(replace(source, tensors=tensors), architecture, config, name, own)
        documents: dict[str, Any] = {CONFIG: config}
        if with_tokenizer:
            tokenizer = restore_tokenizer(keys, architecture.sizes[VOCABULARY])
            # If the model computes with a token id, config.json keeps that one, and not the tokenizer's.
            own_ids = {name: config[name] for name in tokenizer.ids if name in config}
            documents = {CONFIG: config | tokenizer.ids | own_ids, **tokenizer.files}
            if (sampling := restored_sampling(keys)) or own_ids:
                documents[GENERATION_CONFIG] = tokenizer.ids | sampling
        documents[CONFIG] = architecture.whole_config(documents[CONFIG])
    if files.pop(CONFIG, None) is not None:
        architecture.notes.append(f"replaced the attached {CONFIG} with one that fits the GGUF model's keys")
    for path, document in (documents | modules).items():
        text = document if isinstance(document, str) else json.dumps(document, ensure_ascii=False, indent=2)
        files.setdefault(path, in_memory(text.encode()))
    # What the files of the folder now hold must not come back later as metadata that overrides them.
    spent = (f"{name}.", "general.", "tokenizer.", "quantize.", RETYPED)
    custom = {key: value for key, value in source.metadata.custom.items() if not key.startswith(spent)}
    metadata = replace(source.metadata, custom=custom, model_card=restored_card(keys, source))
    return replace(source, tensors=tensors, files=files, metadata=metadata).noting(*architecture.notes)


def _restore_model(
    source: Source, architecture: Decoder, keys: Keys
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors = dict(source.tensors)
    shape = tensors[EMBEDDING].shape if EMBEDDING in tensors else ()
    rows = {name: tensor.shape[0] for name, tensor in tensors.items() if tensor.shape}
    architecture.read_keys(keys, rows | dict(zip((VOCABULARY, WIDTH), shape, strict=False)))
    architecture.check()
    lengths = architecture.vector_lengths()
    computed = {name: tensors.pop(name) for name in lengths if name in tensors}
    restored = weights.from_gguf(tensors, architecture, source.name)
    for name, tensor in architecture.added_tensors(keys).items():
        restored[architecture.full_name(name)] = tensor
    for name, tensor in computed.items():
        architecture.vectors[name] = _vector(name, tensor, lengths[name])
    return restored, architecture.config(keys, tensors)


def _vector(name: str, tensor: Tensor, length: int) -> list[float]:
    if (tensor.dtype, tensor.shape) != ("F32", (length,)):
        raise FormatError(
            f"tensor {name!r}: expected F32 [{length}], found {tensor.dtype} {list(tensor.shape)}"
        )
    return array("f", tensor.data.read()).tolist()


def _check_restored(model: Source, restored: Decoder, config: dict[str, Any], name: str, keys: Keys) -> None:
    """Export the restored `model` again, and raise unless llama.cpp would run that as it runs the original.

    An export computes what its config says, so this finds any of the `keys` that the config has lost.
    """
    again = type(restored)()
    try:
        settings = again.known_settings(config)
        exported, _ = export_architecture(again, settings, model, Files({}), may_decode=True)
    except (FormatError, UnsupportedError) as error:
        raise _refusal(f"the nearest config would not give this file: {error}") from None
    if difference := first_difference(name, keys, without_prefix(exported, again.name)):
        key, found, expected = difference
        raise _refusal(f"its {name}.{key} is {found!r:.60}, and a config can say only {expected!r:.60}")
    for tensor in restored.vector_lengths():
        if not is_close(restored.vectors.get(tensor), again.vectors.get(tensor)):
            raise _refusal(f"no config gives its {tensor}")


def _pooling_files(keys: Keys) -> dict[str, Any]:
    """Return the files that make sentence-transformers pool and normalize as llama.cpp does by default."""
    pooling = lookup(keys, POOLING, int, 0)
    if pooling in _NO_POOLING:
        return {}
    if pooling not in _POOLING_MODES:
        raise _refusal(f"it is a reranker or classifier, with the pooling_type {pooling}")
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(_MODULES.items())
    ]
    modes = {f"pooling_mode_{mode}": number == pooling for number, mode in _POOLING_MODES.items()}
    config = {"word_embedding_dimension": lookup(keys, WIDTH, int), **modes}
    return {"modules.json": modules, f"{_MODULES['Pooling']}/config.json": config}


def _refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"transformers cannot compute what llama.cpp does from it: {cause}. "
        "It can still be quantized, or measured with 'apr eval --runtime llama.cpp'"
    )
