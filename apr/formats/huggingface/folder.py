"""A Hugging Face folder as a source: its weights, sharded or not, with the files beside them attached."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from apr.constants import MIB
from apr.errors import AprError, FormatError, check_limit, located
from apr.formats.detect import opener_of
from apr.formats.huggingface.weights import SAFETENSORS, find_weights, visible_names
from apr.metadata.card import ModelCard
from apr.metadata.core import Metadata
from apr.storage.local import LocalFile
from apr.storage.locks import wait_for_commit
from apr.tensors.data import Data, file_data
from apr.tensors.options import Access
from apr.tensors.source import Source, Tensor
from apr.text import LARGEST_LFS_POINTER, decode_text, refuse_lfs_pointer

ATTACHED = (
    "README.md",
    "LICENSE*",
    "NOTICE*",
    "config*.json",
    "adapter_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "normalizer.json",
    "tekken.json",
    "bpe.codes",
    "*.tiktoken",
    "modeling_*.py",
    "configuration_*.py",
    "tokenization_*.py",
    "spiece.model",
    "spm.model",
    "sentencepiece*.model",
    "source.spm",
    "target.spm",
    "chat_template.*",
    "additional_chat_templates/*",
    "metadata.gguf",
    # sentence-transformers
    "modules.json",
    "sentence_*_config.json",
    "[0-9]_*/*.json",
    "[0-9]_*/*.safetensors",
)

_LARGEST_README = 4 * MIB
_NAMES_SHOWN = 12


def open_folder(folder: str, access: Access, model_name: str | None = None) -> Source:
    access.keys.check_protection(signed=False, encrypted=False)
    wait_for_commit(os.path.join(folder, SAFETENSORS))
    weights, listed = find_weights(folder, visible_names(folder))
    parts = [_open_part(folder, name, access, held=len(weights) == 1) for name in weights]
    tensors = _joined(dict(zip(weights, parts, strict=True)), listed)

    paths, others = attachable(folder)
    attached = {path: LocalFile(os.path.join(folder, path), mmap=False, held=False) for path in paths}
    files = {path: file_data(storage) for path, storage in attached.items()}
    notes = [note for part in parts for note in part.notes] + list(_lfs_pointer_notes(files))
    if unused := sorted({name for name in others if not name.endswith(".index.json")} - {*weights}):
        notes.append(
            f"not taken from the folder: {', '.join(unused[:_NAMES_SHOWN])}"
            + ", ..." * (len(unused) > _NAMES_SHOWN)
        )
    metadata = parts[0].metadata
    metadata = replace(metadata, model_name=metadata.model_name or model_name or folder_name(folder))
    try:
        metadata = _with_card(metadata, files.get("README.md"))
    except AprError as error:
        notes.append(f"README.md is attached, but gave no model card: {error}")
    source = Source(
        name=folder,
        format="huggingface",
        tensors=tensors,
        files=files,
        metadata=metadata,
        storages=[*(storage for part in parts for storage in part.storages), *attached.values()],
        notes=notes,
    )
    # If a writer began to replace the model meanwhile, these files may be of two versions.
    wait_for_commit(os.path.join(folder, SAFETENSORS))
    for file in source.local_files():
        file.check_in_place()
    return source


def _open_part(folder: str, name: str, access: Access, *, held: bool) -> Source:
    storage = LocalFile(os.path.join(folder, name), mmap=access.mmap, held=held)
    with located(name):
        return opener_of(storage, access)(storage, access)


def _lfs_pointer_notes(files: dict[str, Data]) -> Iterator[str]:
    """The weights are usable without these files. A step that parses one refuses it."""
    for path, data in files.items():
        if data.size <= LARGEST_LFS_POINTER:
            try:
                refuse_lfs_pointer(data.read(), path)
            except FormatError as error:
                yield str(error)


def _joined(parts: dict[str, Source], listed: dict[str, str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    homes: dict[str, str] = {}
    for file, part in parts.items():
        for name, tensor in part.tensors.items():
            if homes.setdefault(name, file) != file:
                raise FormatError(f"tensor {name!r} is in both {homes[name]} and {file}")
            tensors[name] = tensor
    for name, file in listed.items():
        if name not in tensors:
            raise FormatError(f"its index lists tensor {name!r} in {file}, which does not hold it")
    return tensors


def attachable(folder: str) -> tuple[list[str], list[str]]:
    """The folder's files that go with a model, and the others at its top. Hidden files are in neither."""
    paths = []
    for entry in os.scandir(folder):
        if entry.name.startswith("."):  # such as another writer's staging folder, which may vanish
            continue
        if entry.is_dir():
            with suppress(PermissionError):
                paths += [f"{entry.name}/{inner.name}" for inner in os.scandir(entry) if inner.is_file()]
        else:
            paths.append(entry.name)
    paths = [path for path in paths if not os.path.basename(path).startswith(".")]
    taken = [path for path in sorted(paths) if any(fnmatchcase(path, pattern) for pattern in ATTACHED)]
    return taken, [path for path in {*paths} - {*taken} if "/" not in path]


def folder_name(folder: str) -> str:
    """Its own name, or owner/name for a folder in Hugging Face's cache."""
    path = os.fsencode(os.path.abspath(folder)).decode(errors="replace")
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", path)
    return cached[1].replace("--", "/") if cached else os.path.basename(path)


def _with_card(metadata: Metadata, readme: Data | None) -> Metadata:
    """The README is what people edit, so it wins over a card in the weights' own metadata."""
    if readme is None:
        return metadata
    check_limit("its size in bytes", readme.size, _LARGEST_README)
    text = decode_text(readme.read(), "it")
    model_id = metadata.model_card.model_id if metadata.model_card else metadata.model_name
    return replace(metadata, model_card=ModelCard.from_huggingface(text, model_id or ""))
