"""Opens a Hugging Face folder as a source: its weights, sharded or not, with the other files attached."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from apr.constants import MIB
from apr.errors import AprError, FormatError, check_limit, located
from apr.formats.detect import opener_of
from apr.formats.huggingface.attachments import attachable
from apr.formats.huggingface.config import CONFIG, as_json
from apr.formats.huggingface.weights import (
    ADAPTER_WEIGHTS,
    NAMED_WEIGHTS,
    SAFETENSORS,
    attached_adapter,
    find_weights,
    json_if_valid,
)
from apr.metadata.card import ModelCard
from apr.metadata.core import Metadata
from apr.storage.base import Storage
from apr.storage.folders import Folder
from apr.storage.paths import with_slashes
from apr.tensors.data import Data, file_data
from apr.tensors.options import Access
from apr.tensors.source import Source, Tensor
from apr.text import LARGEST_LFS_POINTER, decode_text, refuse_lfs_pointer

_LARGEST_README = 4 * MIB
_NAMES_SHOWN = 12


def open_folder(folder: Folder, access: Access, model_name: str | None = None) -> Source:
    access.keys.check_unprotected()
    folder.wait_for_commit(SAFETENSORS)
    weights, listed = find_weights(folder)
    parts = [
        _open_part(folder.open(name, mmap=access.mmap, held=len(weights) == 1), name, access)
        for name in weights
    ]
    tensors = _joined(dict(zip(weights, parts, strict=True)), listed)

    paths, others = attachable(folder)
    for name in _spare_adapters(paths, weights):
        paths.remove(name)
        others.append(name)
    attached = {path: folder.open(path) for path in paths}
    files = {path: file_data(storage) for path, storage in attached.items()}
    notes = [note for part in parts for note in part.notes] + list(_lfs_pointer_notes(files))
    if unused := sorted({name for name in others if not name.endswith(".index.json")} - {*weights}):
        more = ", ..." if len(unused) > _NAMES_SHOWN else ""
        notes.append(f"not taken from the folder: {', '.join(unused[:_NAMES_SHOWN])}{more}")
    metadata = parts[0].metadata
    metadata = replace(metadata, model_name=metadata.model_name or model_name or folder_name(folder.name))
    try:
        metadata = _with_card(metadata, files.get("README.md"))
    except AprError as error:
        notes.append(f"README.md is attached, but gave no model card: {error}")
    source = Source(
        name=folder.name,
        format="huggingface",
        tensors=tensors,
        files=_without_named_weights(files),
        metadata=metadata,
        storages=[*(storage for part in parts for storage in part.storages), *attached.values()],
        folder=folder,
        notes=notes,
    )
    # If a writer began to replace the model meanwhile, these files may be of two versions.
    folder.wait_for_commit(SAFETENSORS)
    for file in source.local_files():
        file.check_in_place()
    return source


def _open_part(storage: Storage, name: str, access: Access) -> Source:
    with located(name):
        return opener_of(storage, access)(storage, access)


def _spare_adapters(paths: list[str], weights: list[str]) -> list[str]:
    """Return the adapter weights not to attach: all but the one form that transformers would apply."""
    beside_model = None if weights[0] in ADAPTER_WEIGHTS else attached_adapter(paths)
    return [name for name in ADAPTER_WEIGHTS if name in paths and name != beside_model]


def _without_named_weights(files: dict[str, Data]) -> dict[str, Data]:
    """Remove the weights' file name from the config, since no output keeps that name."""
    config = json_if_valid(files.get(CONFIG))
    if not (isinstance(config, dict) and config.pop(NAMED_WEIGHTS, None)):
        return files
    return files | {CONFIG: as_json(config)}


def _lfs_pointer_notes(files: dict[str, Data]) -> Iterator[str]:
    """Yield a note for each Git LFS pointer. Only a step that parses or copies one refuses it."""
    for path, data in files.items():
        if data.size <= LARGEST_LFS_POINTER:
            try:
                refuse_lfs_pointer(data.read(), path)
            except FormatError as error:
                yield str(error)


def _joined(parts: dict[str, Source], listed: dict[str, str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    file_of: dict[str, str] = {}
    for file, part in parts.items():
        for name, tensor in part.tensors.items():
            if file_of.setdefault(name, file) != file:
                raise FormatError(f"tensor {name!r} is in both {file_of[name]} and {file}")
            tensors[name] = tensor
    for name, file in listed.items():
        if name not in tensors:
            raise FormatError(f"its index lists tensor {name!r} in {file}, which does not hold it")
    return tensors


def folder_name(folder: str) -> str:
    """Return the folder's own name, or owner/name for a folder in Hugging Face's cache."""
    path = os.fsencode(os.path.abspath(folder)).decode(errors="replace")
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", with_slashes(path))
    return cached[1].replace("--", "/") if cached else os.path.basename(path)


def _with_card(metadata: Metadata, readme: Data | None) -> Metadata:
    """Take the card from the README. People edit that, so it wins over a card in the weights' metadata."""
    if readme is None:
        return metadata
    check_limit("its size in bytes", readme.size, _LARGEST_README)
    text = decode_text(readme.read(), "it")
    model_id = metadata.model_card.model_id if metadata.model_card else metadata.model_name
    return replace(metadata, model_card=ModelCard.from_huggingface(text, model_id or ""))
